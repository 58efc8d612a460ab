"""Who holds which page of the key-value cache, and which prefixes the pages hold. No tensors."""

from array import array
from collections import OrderedDict
from collections.abc import Iterable
from hashlib import blake2b
from itertools import takewhile


def page_key(previous: bytes, tokens: list[int]) -> bytes:
    """Names a full page by its tokens and, through the previous page's key, all those before."""
    return blake2b(previous + array("i", tokens).tobytes(), digest_size=32).digest()


class PagePool:
    """A fixed number of pages, counted by reference.

    A published page outlives its last holder, and can be found by its key until its room is needed.
    """

    def __init__(self, num_pages: int, page_tokens: int) -> None:
        self.num_pages = num_pages
        self.page_tokens = page_tokens
        self._holders = [0] * num_pages
        self._blank = list(reversed(range(num_pages)))  # a stack, so that few pages get touched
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

    def allocate(self) -> int:
        if self._blank:
            page = self._blank.pop()
        else:
            page, _ = self._idle.popitem(last=False)
            del self._page_by_key[self._key_by_page.pop(page)]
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
