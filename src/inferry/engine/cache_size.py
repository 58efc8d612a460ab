"""How many pages of each group a language model's cache gets."""

import math

from inferry.core.errors import LoadError
from inferry.core.memory import Account
from inferry.engine._native import PAGE_TOKENS
from inferry.engine.executors.base import ByGroup
from inferry.engine.graph import Graph
from inferry.engine.page_groups import most_window_pages
from inferry.engine.paging import CacheLayout
from inferry.engine.states import PAGES_PER_SEQUENCE

MAX_CACHE_TOKENS = 2**28
_USUAL_BYTES = 2**30  # unless four contexts take more
_SNAPSHOT_BYTES, _LEAST_SNAPSHOTS, _MOST_SNAPSHOTS = 2**28, 16, 4096


def pages_for(tokens: int) -> int:
    return math.ceil(tokens / PAGE_TOKENS)


def lay_out_cache(
    graph: Graph,
    page_bytes: ByGroup,
    memory: Account,
    cache_tokens: int | None,
    batch_size: int,
    step_tokens: int,
) -> CacheLayout:
    """By default it takes what is usual for that memory. Recurrent states take up to a third."""
    spare_bytes = memory.available() if cache_tokens else memory.usual_cache_bytes()
    full_bytes, window_bytes, state_bytes = page_bytes
    states = snapshots = 0
    if state_bytes:
        snapshots = min(max(_LEAST_SNAPSHOTS, _SNAPSHOT_BYTES // state_bytes), _MOST_SNAPSHOTS)
        states = min(PAGES_PER_SEQUENCE * batch_size + snapshots, spare_bytes // 3 // state_bytes)
        states = max(PAGES_PER_SEQUENCE, states)
    room = spare_bytes - states * state_bytes

    if cache_tokens:
        wanted = pages_for(cache_tokens)
    else:
        per_context = pages_for(graph.context) * (2 if graph.encoder else 1)
        wanted = max(4 * per_context, _USUAL_BYTES // max(1, full_bytes + window_bytes))
        wanted = min(wanted, batch_size * per_context, pages_for(MAX_CACHE_TOKENS))

    # Sliding layers need pages for each sequence's window, however long it is.
    window_pages = 0
    if graph.window:
        each = most_window_pages(graph.window, step_tokens, PAGE_TOKENS)
        least = min(each, room // (full_bytes + window_bytes))
        window_pages = min(wanted, batch_size * each, max(1, least, room * 3 // 4 // window_bytes))
        if window_pages < each:
            wanted = min(wanted, window_pages)
    pages = min(wanted, (room - window_pages * window_bytes) // max(1, full_bytes))
    if cache_tokens and pages < pages_for(cache_tokens):
        raise LoadError(
            f"cache_tokens is {cache_tokens}, but the memory left beside the weights holds "
            f"{max(0, pages) * PAGE_TOKENS}."
        )
    pages = max(1, pages)
    return CacheLayout(ByGroup(pages, min(pages, window_pages), states), graph.window, snapshots)


def pages_per_beam(layout: CacheLayout, beams: int, step_tokens: int) -> int:
    """The longest that so many sequences can be, in pages, if they must all fit at once."""
    if layout.window:
        each = layout.pages.window // beams
        if each < most_window_pages(layout.window, step_tokens, PAGE_TOKENS):
            return each
    return layout.pages.full // beams
