"""Who holds which page of the key-value cache, and which prefixes the pages hold. No tensors."""

from array import array
from collections import OrderedDict
from collections.abc import Iterable
from hashlib import blake2b
from itertools import takewhile

NO_PAGE = -1


def page_key(previous: bytes, tokens: list[int]) -> bytes:
    """Names a full page by its tokens and, through the previous page's key, all those before."""
    return blake2b(previous + array("i", tokens).tobytes(), digest_size=32).digest()


class PagePool:
    """A fixed number of pages, counted by reference.

    A published page outlives its last holder, and can be found by its key until its room is needed.
    """

    def __init__(self, num_pages: int, most_idle: int | None = None) -> None:
        self.num_pages = num_pages
        self._most_idle = num_pages if most_idle is None else most_idle
        self.clear()

    def clear(self) -> None:
        self._holders = [0] * self.num_pages
        self._blank = list(
            reversed(range(self.num_pages))
        )  # a stack, so that few pages get touched
        self._idle: OrderedDict[int, None] = OrderedDict()  # published and unheld, stalest first
        self._page_by_key: dict[bytes, int] = {}
        self._key_by_page: dict[int, bytes] = {}

    @property
    def num_free(self) -> int:
        return len(self._blank) + len(self._idle)

    def find(self, keys: Iterable[bytes]) -> list[int]:
        """The pages of the first keys, up to one that isn't there."""
        return [self._page_by_key[key] for key in takewhile(self._page_by_key.__contains__, keys)]

    def count_holders(self, page: int) -> int:
        return self._holders[page]

    def is_private(self, page: int) -> bool:
        """Whether its one holder may write to it."""
        return self._holders[page] == 1 and page not in self._key_by_page

    def allocate(self) -> int:
        if not self._blank:
            self._evict()
        page = self._blank.pop()
        self._holders[page] = 1
        return page

    def hold(self, pages: list[int]) -> None:
        for page in pages:
            self._holders[page] += 1
            self._idle.pop(page, None)

    def publish(self, page: int, key: bytes) -> None:
        if key not in self._page_by_key:
            self._page_by_key[key] = page
            self._key_by_page[page] = key

    def withdraw(self, key: bytes) -> None:
        if (page := self._page_by_key.pop(key, None)) is not None:
            del self._key_by_page[page]
            if page in self._idle:
                del self._idle[page]
                self._blank.append(page)

    def release(self, pages: list[int]) -> None:
        # A sequence's last page goes stale first: it is of no use without the ones before it.
        for page in reversed(pages):
            self._holders[page] -= 1
            if self._holders[page] > 0:
                continue
            if page in self._key_by_page:
                self._idle[page] = None
            else:
                self._blank.append(page)
        while len(self._idle) > self._most_idle:
            self._evict()

    def _evict(self) -> None:
        self.withdraw(self._key_by_page[next(iter(self._idle))])
