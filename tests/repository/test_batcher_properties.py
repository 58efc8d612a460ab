"""The batcher and the sequences on top of it, under random traffic and random failures."""

import asyncio
import random
from collections import defaultdict

import numpy as np
import pytest
import zoo
from google.protobuf import text_format

from inferry.core.errors import InferryError, ModelError
from inferry.core.inference import Request, Response
from inferry.core.model import State
from inferry.core.statistics import Statistics
from inferry.core.supervisor import CrashError
from inferry.repository.config.conversion import describe
from inferry.repository.config.schema import ModelConfig
from inferry.repository.model import ConfiguredModel
from inferry.repository.scheduling.batcher import BatchSettings, DynamicBatcher
from inferry.repository.scheduling.call import Instance
from inferry.repository.scheduling.sequences import Sequences

RAISES, CRASHES = -1, -2


async def drain(model):
    while model.is_busy or model.has_sessions:
        await asyncio.sleep(0.02)


class Negator(Instance):
    def __init__(self, rng):
        super().__init__()
        self.rng, self.batches = rng, []

    async def run(self, calls):
        self.batches.append([(call.request.sequence_id, call.inputs["x"]) for call in calls])
        await pause(self.rng)
        firsts = {call.inputs["x"][0, 0] for call in calls}
        if CRASHES in firsts:
            self.become(State.LOADING)
            asyncio.get_running_loop().call_later(0.001, self.become, State.READY)
            raise CrashError("died")
        if RAISES in firsts:
            raise ModelError("raised")
        for call in calls:
            call.settle(Response({"y": -call.inputs["x"]}))
        return 0, 0

    async def stop(self):
        pass

    def become(self, state):
        self.state = state
        for watcher in self.watchers:
            watcher()


async def pause(rng):
    for _ in range(rng.randrange(4)):
        await asyncio.sleep(0)


def model_of(scheduling, instances):
    config = text_format.Parse(f"max_batch_size: 4 {zoo.XY} {scheduling}", ModelConfig())
    figures = Statistics()
    if config.HasField("sequence_batching"):
        executor = Sequences(config, instances, {}, figures)
    else:
        executor = DynamicBatcher(instances, BatchSettings.read(config, retries=True), figures)
    return ConfiguredModel(describe(config), "1", executor, figures)


@pytest.mark.parametrize("seed", range(30))
def test_each_request_gets_its_own_answer_or_its_own_failure(seed):
    rng = random.Random(seed)
    instances = [Negator(rng) for _ in range(rng.randint(1, 3))]
    scheduling = f"""dynamic_batching {{
        max_queue_delay_microseconds: {rng.choice([0, 500])}
        preferred_batch_size: {rng.randint(1, 4)}
        priority_levels: 2 default_priority_level: 1 default_queue_policy {{
        allow_timeout_override: true timeout_action: {rng.choice(["REJECT", "DELAY"])} }} }}"""
    model = model_of(scheduling, instances)

    async def ask(number):
        await asyncio.sleep(rng.random() / 100)
        x = np.full((rng.randint(1, 9), rng.randint(1, 2)), number, np.float32)
        x[0, 0] = fault = rng.choices([number, RAISES, CRASHES], [20, 1, 1])[0]
        timeout = rng.choice([0, 0, 0, 100])
        answer = model.submit(Request({"x": x}, priority=rng.randint(0, 3), timeout_us=timeout))
        await pause(rng)
        if rng.random() < 0.1 and answer.cancel():
            return
        (outcome,) = await asyncio.gather(answer, return_exceptions=True)
        if isinstance(outcome, Response):
            assert fault == number
            assert np.array_equal(outcome.outputs["y"], -x)
        else:
            assert fault < 0 or (timeout and "timeout expired" in str(outcome))

    async def main():
        await asyncio.wait_for(asyncio.gather(*map(ask, range(100))), 20)
        await drain(model)

    asyncio.run(main())
    for batch in (batch for instance in instances for batch in instance.batches):
        assert sum(len(x) for _, x in batch) <= 4
        assert len({x.shape[1:] for _, x in batch}) == 1
    counts = model.statistics.requests
    assert (counts["success"].count + counts["fail"].count, model.statistics.waiting) == (100, 0)


@pytest.mark.parametrize("seed", range(30))
def test_a_sequence_runs_in_order_on_one_instance_and_frees_its_seat(seed):
    rng = random.Random(seed)
    instances = [Negator(rng) for _ in range(rng.randint(1, 2))]
    patient = "direct { max_queue_delay_microseconds: 300 minimum_slot_utilization: 0.5 }"
    strategy = rng.choice(["direct {}", patient, "oldest { max_candidate_sequences: 3 }"])
    idle = "max_sequence_idle_microseconds: 60000000"
    model = model_of(f"sequence_batching {{ {strategy} {idle} }}", instances)

    async def converse(identity, troubled):
        answers = []
        for step in range(6):
            value = CRASHES if troubled and rng.random() < 0.02 else step
            flags = {"sequence_start": step == 0, "sequence_end": step == 5}
            x = np.full((1, 1), value, np.float32)
            answers.append(model.submit(Request({"x": x}, sequence_id=identity, **flags)))
            await pause(rng)
            if troubled and rng.random() < 0.03:
                answers[-1].cancel()
        outcomes = await asyncio.gather(*answers, return_exceptions=True)
        kinds = Response | InferryError | asyncio.CancelledError if troubled else Response
        assert all(isinstance(each, kinds) for each in outcomes)

    async def main():
        for first, troubled in ((1, True), (100, False)):
            talks = (converse(first + i, troubled) for i in range(20))
            await asyncio.wait_for(asyncio.gather(*talks), 20)
            await asyncio.wait_for(drain(model), 20)

    asyncio.run(main())
    seen = defaultdict(list)
    for number, instance in enumerate(instances):
        for identity, x in (row for batch in instance.batches for row in batch if row[0]):
            seen[identity].append((number, x.item()))
    for steps in seen.values():
        assert len({number for number, _ in steps}) == 1
        assert all(value in (i, CRASHES) for i, (_, value) in enumerate(steps))
