"""The thread that runs a model: schedule, run, commit, for as long as there is work."""

import logging
import os
import threading
import time
from collections import defaultdict
from collections.abc import Iterable, Sequence

from inferry.core.errors import QueueFullError, UnavailableError
from inferry.core.model import Reading
from inferry.engine.decoding import Context, Counts, Due, EngineSequence, Strategy
from inferry.engine.executors.base import Executor, Floats
from inferry.engine.plan import Plan
from inferry.engine.scheduler import Scheduler
from inferry.engine.sequence import SequenceGroup
from inferry.engine.speculation.speculator import Speculator
from inferry.engine.tiles import TileEncoder
from inferry.engine.turns import Turn

log = logging.getLogger("inferry")

EngineRequest = SequenceGroup[EngineSequence]
Beams = Sequence[EngineSequence]  # one sequence, or those of a search


class Engine:
    """Takes requests from any thread. Its own thread exists only while it has work.

    It holds up to `capacity` sequences. Beyond that it still takes a request that is within an
    equal share of them, so that a large one can't shut out the small.
    """

    def __init__(
        self,
        executor: Executor,
        scheduler: Scheduler[EngineSequence],
        speculator: Speculator | None,
        capacity: int,
        tile_encoder: TileEncoder | None = None,
    ) -> None:
        self._executor, self._scheduler, self._speculator = executor, scheduler, speculator
        self.capacity, self._tile_encoder = capacity, tile_encoder
        self.is_open = True
        self._num_prompt_tokens = 0
        self._counts = Counts()
        self._start_afresh()

    def _start_afresh(self) -> None:
        self._pid = os.getpid()
        self._lock = threading.RLock()  # a finalizer may cancel or close while it is held
        self._thread: threading.Thread | None = None
        self._held: dict[EngineSequence, EngineRequest] = {}  # neither ended nor cancelled
        self._sizes: dict[EngineRequest, int] = {}  # how many of those each has
        self._arrived: list[tuple[EngineRequest, Beams]] = []
        self._cancelled: list[EngineSequence] = []

    def count_requests(self) -> int:
        return len(self._sizes)

    def submit(self, request: EngineRequest, parts: list[Beams]) -> None:
        """Adds all of the parts to a request, or none."""
        if self._pid != os.getpid():  # forked: the parent's thread and requests stayed with it
            self._start_afresh()
            self._scheduler.reset()
        sequences = [each for beams in parts for each in beams]
        with self._lock:
            self._check_room(request, len(sequences))
            if self._thread is None:
                thread = threading.Thread(target=self._work, name="inferry-engine", daemon=True)
                thread.start()
                self._thread = thread
            for sequence in sequences:
                self._held[sequence] = request
                self._sizes[request] = self._sizes.get(request, 0) + 1
            self._arrived += [(request, beams) for beams in parts]

    def cancel(self, sequences: Iterable[EngineSequence]) -> None:
        """Drops those that haven't ended, before the next step."""
        with self._lock:
            self._cancelled += [each for each in list(sequences) if self._let_go(each)]

    def close(self) -> None:
        """Fails what is in flight, waits for the step under way, and frees the model."""
        self.is_open = False
        if self._pid == os.getpid():
            with self._lock:
                thread = self._thread
            if thread and thread is not threading.current_thread():
                thread.join()
        for part in (self._executor, self._speculator, self._tile_encoder):
            if part:
                part.close()

    def readings(self) -> list[Reading]:
        scheduler, pager, counts = self._scheduler, self._scheduler.pager, self._counts
        running = len(scheduler.running)
        tiles = [self._tile_encoder.num_encoded] if self._tile_encoder else []
        return [
            *(Reading("encoded_tiles_total", "Tiles of pictures encoded.", x) for x in tiles),
            Reading("sequences_running", "Sequences in the batch.", running),
            Reading("sequences_waiting", "Sequences in line.", max(0, len(self._held) - running)),
            Reading("cache_usage_ratio", "Cache pages held.", pager.usage),
            Reading("steps_total", "Forward passes.", scheduler.num_steps),
            Reading("prompt_tokens_total", "Prompt tokens accepted.", self._num_prompt_tokens),
            Reading("cached_tokens_total", "Prompt tokens reused.", pager.num_cached_tokens),
            Reading("generated_tokens_total", "Tokens generated.", counts.tokens),
            Reading(
                "accepted_drafts_total", "Guessed tokens that were right.", counts.accepted_drafts
            ),
            Reading("rejected_drafts_total", "Guessed tokens run in vain.", counts.rejected_drafts),
            Reading("preemptions_total", "Sequences paused for room.", scheduler.num_preemptions),
        ]

    def _check_room(self, request: EngineRequest, count: int) -> None:
        if not self.is_open:
            raise UnavailableError("The model has been closed.")
        held, size = len(self._held), self._sizes.get(request, 0) + count
        share = self.capacity // (len(self._sizes) + (request not in self._sizes))
        if held + count > self.capacity and size > share:
            raise QueueFullError(
                f"The queue is full: it holds {held} of {self.capacity} sequences, "
                f"and this request has {count}. Try again shortly."
            )

    def _work(self) -> None:
        scheduler = self._scheduler
        with Turn(self._executor.device) as turn:
            while self._take_in():
                if not self.is_open:
                    closed = UnavailableError("The model was closed before it finished.")
                    self._fail(scheduler.sequences, closed)
                    continue
                try:
                    plan = self._step()
                except Exception as error:
                    log.exception("A step failed")
                    self._fail(list(scheduler.running) or scheduler.sequences, error)
                    continue
                if scheduler.requests:  # a backlog lets another model have only single steps
                    turn.give_way(0 if plan.is_full else plan.seconds(plan.load))

    def _take_in(self) -> bool:
        """Hands the scheduler what other threads have left. Returns whether there is work."""
        with self._lock:
            while self._arrived or self._cancelled:
                arrived, cancelled = self._arrived, self._cancelled
                self._arrived, self._cancelled = [], []
                for request, beams in arrived:
                    self._scheduler.add(request, beams)
                    self._num_prompt_tokens += beams[0].num_input_tokens
                for sequence in cancelled:
                    if sequence in self._scheduler:
                        self._scheduler.remove(sequence)
            if not self._scheduler.requests:
                self._thread = None
            return bool(self._scheduler.requests)

    def _step(self) -> Plan[EngineSequence]:
        plan = self._scheduler.schedule()
        for request in self._scheduler.running.values():
            request.start_time = request.start_time or time.monotonic()
        if self._speculator:
            self._speculator.add_drafts(plan)
        logits = self._run(plan)
        self._commit(plan, logits)
        return plan

    def _run(self, plan: Plan[EngineSequence]) -> Floats:
        began = time.perf_counter()
        for tile in plan.tiles:
            assert self._tile_encoder
            self._tile_encoder.encode(tile)
        logits = self._executor.run(plan.step)
        if timer := self._scheduler.timer:
            timer.observe(plan.load, time.perf_counter() - began)
        return logits

    def _commit(self, plan: Plan[EngineSequence], logits: Floats) -> None:
        self._scheduler.commit(plan)
        dues: defaultdict[Strategy, list[Due]] = defaultdict(list)
        end = 0
        for sequence, feed in plan.feeds.items():
            drafts, start, end = plan.drafts.get(sequence, ()), end, end + feed.wanted
            if sequence.wants_prompt_logits:
                self._report_prompt(sequence, logits[start : end - len(drafts)])
            if feed.wanted and not sequence.num_pending and sequence in self._scheduler:
                dues[sequence.strategy].append(Due(sequence, end - len(drafts) - 1, drafts))
        context = Context(self._executor.draw, self._scheduler, self._end, self._counts)
        for strategy, own in dues.items():
            strategy.advance(own, logits, context)

    def _report_prompt(self, sequence: EngineSequence, logits: Floats) -> None:
        position = sequence.num_computed - len(logits)
        if len(logits) and position < sequence.num_prompt_tokens:
            try:
                sequence.on_prompt_logits(position, logits)
            except Exception as error:
                self._end(sequence, error)

    def _let_go(self, sequence: EngineSequence) -> bool:
        """Frees its place in the queue. Returns whether it had one."""
        with self._lock:
            if request := self._held.pop(sequence, None):
                self._sizes[request] -= 1
                if not self._sizes[request]:
                    del self._sizes[request]
        return request is not None

    def _end(self, sequence: EngineSequence, error: Exception | None) -> None:
        self._scheduler.remove(sequence)
        self._let_go(sequence)
        sequence.on_end(error)

    def _fail(self, sequences: list[EngineSequence], error: Exception) -> None:
        for sequence in sequences:
            self._end(sequence, error)
