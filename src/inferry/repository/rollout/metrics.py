"""The rollouts that are in force, and what their shadows have shown, for Prometheus."""

from collections.abc import Iterator

from inferry.core.registry import Registry
from inferry.core.statistics import CustomMetric, Sample
from inferry.repository.rollout.routing import VersionRouter


def rollout_metrics(models: Registry) -> list[CustomMetric]:
    routers = [(x, each) for x, each in models.routings.items() if isinstance(each, VersionRouter)]
    return [
        CustomMetric(
            f"inferry_{name}",
            kind,
            meaning,
            [
                sample._replace(labels={"model": model, **sample.labels})
                for model, router in routers
                for sample in read(router)
            ],
        )
        for name, kind, meaning, read in (
            ("version_share", "gauge", "Of the requests that name no version.", _shares),
            ("version_label", "gauge", "1 for the version that a label names.", _labels),
            ("shadow_requests_total", "counter", "Copies, by their outcome.", _outcomes),
            ("shadow_difference", "histogram", "From the live output, 0 to 1.", _differences),
        )
    ]


def _shares(router: VersionRouter) -> Iterator[Sample]:
    for model, share in router.shares.items():
        yield Sample({"version": model.version}, share)


def _labels(router: VersionRouter) -> Iterator[Sample]:
    for label in filter(None, router.labels):
        yield Sample({"version": router.labels[label].version, "label": label}, 1)


def _outcomes(router: VersionRouter) -> Iterator[Sample]:
    for (version, outcome), count in router.counts.outcomes.items():
        yield Sample({"version": version, "outcome": outcome}, count)


def _differences(router: VersionRouter) -> Iterator[Sample]:
    for (version, output), histogram in router.counts.differences.items():
        yield from histogram.samples({"version": version, "output": output})
