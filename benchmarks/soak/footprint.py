"""What the server and its workers hold when at rest, and whether that grows."""

import json
from itertools import combinations
from statistics import median
from typing import NamedTuple

from soak.ledger import Verdict
from soak.server import Server


class Footprint(NamedTuple):
    """The last two are the server's alone. They show a leak long before resident memory does."""

    resident_mb: float
    threads: int
    handles: int
    allocated_mb: float
    objects: int

    @classmethod
    async def of(cls, server: Server) -> "Footprint":
        family = [server.process, *server.process.children(recursive=True)]
        memory = [each.memory_info() for each in family]
        return cls(
            # Without mapped files, which the system drops and reads in again as it likes.
            sum(each.rss - getattr(each, "shared", 0) for each in memory) / 1e6,
            sum(each.num_threads() for each in family),
            sum(each.num_fds() for each in family),
            *json.loads(await server.ask("/predict/census", b"0")),
        )


# A pool adds a thread when it first needs one, and allocators keep some of what is freed.
ALLOWED = Footprint(resident_mb=40, threads=3, handles=2, allocated_mb=12, objects=5000)


def growth(readings: list[float]) -> float:
    """Over all but the first third, in which caches and pools fill.

    It follows the median of the slopes between all pairs, which neither a stray reading nor a
    single step near an end can move.
    """
    kept = list(enumerate(readings[len(readings) // 3 :]))
    slope = median((b - a) / (j - i) for (i, a), (j, b) in combinations(kept, 2))
    return slope * (len(kept) - 1)


def verdicts(footprints: list[Footprint]) -> list[Verdict]:
    found = []
    for name, allowed, *readings in zip(Footprint._fields, ALLOWED, *footprints, strict=True):
        grown = growth(readings)
        seen = (
            f"{readings[0]:.0f} to {readings[-1]:.0f}; once warm {grown:+.0f}, of {allowed} allowed"
        )
        found.append(Verdict(f"{name.replace('_mb', ' MB')} at rest", grown <= allowed, seen))
    return found
