"""Finding the fastest way to run a model on this machine."""

import statistics
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from inferry.backends import catalog, store
from inferry.backends.base import Options
from inferry.backends.identification import identify
from inferry.backends.runtime import Runtime
from inferry.core.errors import InferryError, LoadError
from inferry.core.machine import thread_budget
from inferry.core.tensors import Tensors, TensorSpec
from inferry.tools.samples import Samples, distance

BATCH_SIZES = (1, 4, 16)

_TOLERANCE, _LOWERED_TOLERANCE = 1e-3, 0.05
_ROUNDS = 3
_SETTLING_SECONDS = 0.02  # for the last candidate's threads to stop spinning
_GAIN = 1.05  # that a larger batch must bring, to be worth its wait


@dataclass(frozen=True)
class TuningJob:
    """The command's help documents the fields."""

    model: Path
    device: str = "cpu"
    precision: str | None = None
    backends: Sequence[str] = ()
    threads: Sequence[int] = ()
    batch_sizes: Sequence[int] = ()
    inputs: Sequence[TensorSpec] = ()
    sample: Path | None = None
    seconds: float = 0.5
    tolerance: float | None = None


@dataclass
class Candidate:
    backend: str
    threads: int
    fault: str = ""  # why it is out
    distance: float = 0.0
    times: dict[int, list[float]] = field(default_factory=dict)  # of its calls, by batch size

    def seconds(self, rows: int) -> float:
        return statistics.median(self.times[rows])

    def cost(self) -> float:
        """Every batch size counts alike."""
        return statistics.geometric_mean(map(self.seconds, self.times))


class TuningResult(NamedTuple):
    candidates: list[Candidate]  # the fastest first
    batch_sizes: list[int]
    tuning: store.Tuning
    record: Path


def tune(job: TuningJob, tell: Callable[[str], object] = str) -> TuningResult:
    """The outputs to agree with are those of the format's usual backend, in full precision."""
    file, options = identify(job.model), Options(job.device, precision=job.precision)
    named = [catalog.choose(name, file, options).name for name in job.backends]
    backends = named or catalog.ready(file, options)
    with Runtime(job.model, device=job.device, inputs=job.inputs) as usual:
        samples = Samples(usual.inputs, job.inputs, job.sample)
        if job.batch_sizes and not samples.can_batch:
            raise LoadError("The model's inputs have no free first axis, so it has no batch size.")
        sizes = sorted({*(job.batch_sizes or BATCH_SIZES)}) if samples.can_batch else [1]
        batches = {rows: samples.make(rows) for rows in sizes}
        references = {rows: usual.infer(batch) for rows, batch in batches.items()}
    candidates = []
    for threads in job.threads or _thread_counts(options):
        tell(f"Timing {', '.join(backends)} on {threads} thread(s)")
        group = [Candidate(backend, threads) for backend in backends]
        _race(group, job, batches, references)
        candidates += group
    fit = sorted((each for each in candidates if not each.fault), key=Candidate.cost)
    if not fit:
        faults = dict.fromkeys(f"{each.backend}: {each.fault}" for each in candidates)
        raise LoadError("\n".join(["No backend gave the right outputs.", *faults]))
    tuning = store.Tuning(fit[0].backend, fit[0].threads, _enough_rows(fit[0]))
    record = store.remember(file, options, tuning)
    return TuningResult([*fit, *(each for each in candidates if each.fault)], sizes, tuning, record)


def _thread_counts(options: Options) -> list[int]:
    budget = thread_budget()
    if options.kind != "cpu":
        return [budget]
    return sorted({budget, max(1, budget // 2), 1}, reverse=True)


def _race(
    group: list[Candidate], job: TuningJob, batches: dict[int, Tensors], wanted: dict[int, Tensors]
) -> None:
    """They take turns, so that whatever else the machine is doing slows them alike."""
    usual = _TOLERANCE if job.precision in (None, "fp32") else _LOWERED_TOLERANCE
    tolerance = usual if job.tolerance is None else job.tolerance
    with ExitStack() as stack:
        runners = []
        for candidate in group:
            try:
                runtime = stack.enter_context(_open(candidate, job, batches))
                gaps = [distance(runtime.infer(batches[rows]), wanted[rows]) for rows in batches]
            except InferryError as error:
                candidate.fault = str(error)
                continue
            candidate.distance = max(gaps)
            if candidate.distance > tolerance:
                candidate.fault = f"Its outputs differ by {candidate.distance:.2g}."
            else:
                runners.append((candidate, runtime))
        for rows, batch in batches.items():
            for candidate, runtime in runners * _ROUNDS:
                times = candidate.times.setdefault(rows, [])
                times += _time(runtime, batch, job.seconds / _ROUNDS)


def _open(candidate: Candidate, job: TuningJob, batches: dict[int, Tensors]) -> Runtime:
    least, most = batches[min(batches)], batches[max(batches)]
    return Runtime(
        job.model,
        backend=candidate.backend,
        device=job.device,
        threads=candidate.threads,
        precision=job.precision,
        shapes={x: (least[x].shape, most[x].shape, most[x].shape) for x in most},
        inputs=job.inputs,
    )


def _time(runtime: Runtime, batch: Tensors, seconds: float) -> list[float]:
    time.sleep(_SETTLING_SECONDS)
    times: list[float] = []
    deadline = time.perf_counter() + seconds
    while not times or time.perf_counter() < deadline:
        began = time.perf_counter()
        runtime.infer(batch)
        times.append(time.perf_counter() - began)
    return times


def _enough_rows(winner: Candidate) -> int | None:
    """The least batch that does about as well as any. None if the largest still gained."""
    rates = {rows: rows / winner.seconds(rows) for rows in winner.times}
    enough = min(rows for rows, rate in rates.items() if rate * _GAIN >= max(rates.values()))
    return enough if enough < max(rates) else None
