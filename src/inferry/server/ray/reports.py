"""Making one page of those in which each replica tells of its own load."""

import re
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any

import msgspec

Json = dict[str, Any]
Pages = Mapping[str, bytes]  # by the replica's id

_SERIES = re.compile(rb"([\w:]+)(?:\{(.*)\})? (\S+)")
_STATISTICS = re.compile(r"/v2/models(/.+)?/stats")


def merger(path: str) -> Callable[[Pages], bytes] | None:
    if path == "/metrics":
        return _merge_metrics
    if path == "/api/ps":
        return partial(_merge_json, _merge_loaded)
    if path == "/console/state":
        return partial(_merge_json, _merge_console)
    return partial(_merge_json, _merge_statistics) if _STATISTICS.fullmatch(path) else None


def _merge_metrics(pages: Pages) -> bytes:
    """Labels each series with its replica. A sum would fall whenever one of them ended.

    This goes by lines, since prometheus_client would rename those of Triton's that count.
    """
    heads: defaultdict[bytes, dict[bytes, bytes]] = defaultdict(dict)
    series: defaultdict[bytes, list[bytes]] = defaultdict(list)
    for replica, page in pages.items():
        family, own = b"", b'ray_replica="%b"' % replica.encode()
        for line in page.split(b"\n"):
            if line.startswith(b"# "):
                _, kind, family, *_ = line.split(b" ", 3)
                heads[family].setdefault(kind, line)
            elif found := _SERIES.fullmatch(line):
                labels = b",".join(filter(None, [found[2], own]))
                series[family].append(b"%b{%b} %b" % (found[1], labels, found[3]))
    lines = (line for family, head in heads.items() for line in (*head.values(), *series[family]))
    return b"".join(line + b"\n" for line in lines)


def _merge_json(merge: Callable[[list[Json]], Json], pages: Pages) -> bytes:
    return msgspec.json.encode(merge([msgspec.json.decode(page) for page in pages.values()]))


def _merge_console(states: list[Json]) -> Json:
    totals: Counter[str] = Counter()
    for state in states:
        totals.update(state["totals"])
    for card in states[0]["models"]:
        card["facts"]["replicas"] = len(states)
    # Each machine's monotonic clock starts at another time.
    return {**states[0], "clock": time.time(), "totals": totals}


def _merge_loaded(pages: list[Json]) -> Json:
    """A model is loaded until its last replica unloads it."""
    models = sorted((x for page in pages for x in page["models"]), key=lambda x: x["expires_at"])
    return {"models": list({model["name"]: model for model in models}.values())}


def _merge_statistics(pages: list[Json]) -> Json:
    models = [model for page in pages for model in page["model_stats"]]
    return {"model_stats": _add_up_by(("name", "version"), models)}


def _add_up_by(keys: tuple[str, ...], entries: Iterable[Json]) -> list[Json]:
    groups = defaultdict(list)
    for entry in entries:
        groups[tuple(entry[key] for key in keys)].append(entry)
    return [
        _add_up("", group) | dict(zip(keys, values, strict=True))
        for values, group in sorted(groups.items())
    ]


def _add_up(field: str, values: list[Any]) -> Any:
    if isinstance(values[0], dict):
        return {name: _add_up(name, [each[name] for each in values]) for name in values[0]}
    if field == "batch_stats":
        return _add_up_by(("batch_size",), (entry for each in values for entry in each))
    if field == "last_inference":
        return max(values)
    return sum(values) if isinstance(values[0], int) else values[0]
