"""The metrics that Python models define. They live here, so that instances share them."""

import bisect
import re
from dataclasses import dataclass
from itertools import accumulate

from inferry.core import limits
from inferry.core.errors import InvalidRequestError, quote
from inferry.core.statistics import CustomMetric, Sample

_NAME = re.compile(r"[a-zA-Z_:][a-zA-Z0-9_:]*")


@dataclass
class _Series:
    family: str
    labels: dict[str, str]
    bounds: list[float]  # of a histogram's buckets
    counts: list[int]
    value: float = 0.0


class CustomMetrics:
    def __init__(self) -> None:
        self._families: dict[str, tuple[str, str]] = {}  # the kind and meaning of each
        self._series: list[_Series] = []
        self._numbers: dict[object, int] = {}

    def define(self, name: str, kind: str, meaning: str) -> None:
        _check_names(name)
        if self._families.setdefault(name, (kind, meaning))[0] != kind:
            raise InvalidRequestError(f"The metric {quote(name)} is already of another kind.")

    def create(self, family: str, labels: dict[str, str], bounds: list[float]) -> int:
        """Returns the number by which the series is changed and read."""
        _check_names(*labels)
        key = (family, frozenset(labels.items()))
        if key not in self._numbers:
            if len(self._series) == limits.CUSTOM_METRICS:
                raise InvalidRequestError(
                    f"Models have made {len(self._series)} metrics, the limit."
                )
            self._numbers[key] = len(self._series)
            self._series.append(_Series(family, labels, sorted(bounds), [0] * (len(bounds) + 1)))
        return self._numbers[key]

    def change(self, verb: str, number: int, value: float) -> None:
        series = self._series[number]
        series.value = value if verb == "set" else series.value + value
        if verb == "observe":
            series.counts[bisect.bisect_left(series.bounds, value)] += 1

    def value(self, number: int) -> float:
        return self._series[number].value

    def families(self) -> list[CustomMetric]:
        families = {name: CustomMetric(name, *facts, []) for name, facts in self._families.items()}
        for series in self._series:
            family, labels = families[series.family], series.labels
            if family.kind != "histogram":
                family.samples.append(Sample(labels, series.value))
                continue
            bounds = [*map(str, series.bounds), "+Inf"]
            for bound, count in zip(bounds, accumulate(series.counts), strict=True):
                family.samples.append(Sample({**labels, "le": bound}, count, "_bucket"))
            family.samples.append(Sample(labels, series.value, "_sum"))
            family.samples.append(Sample(labels, sum(series.counts), "_count"))
        return list(families.values())


def _check_names(*names: str) -> None:
    for name in names:
        if not _NAME.fullmatch(name):
            raise InvalidRequestError(
                f"{quote(name)} can't name a metric or a label. Use letters, digits and _."
            )
