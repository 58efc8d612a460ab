"""The caller's side. One thread sends items to the remote workers, and one takes their answers."""

import itertools
import math
import secrets
from contextlib import suppress
from dataclasses import replace
from time import monotonic
from typing import Any

from msgspec.msgpack import encode

from inferry.batching.calls import ItemCall
from inferry.batching.dispatcher import BatchDispatcher
from inferry.batching.options import BatchOptions
from inferry.batching.redis import messages
from inferry.batching.redis.broker import BLOCK_SECONDS, FIELD, GROUP, Broker, RedisError
from inferry.core import limits
from inferry.core.errors import InferryError, QueueFullError, UnavailableError
from inferry.core.model import State
from inferry.core.threads import Condition, start_thread, thread_id

_SWEEP_SECONDS = 0.05
_AT_ONCE = 256
# Adds an item unless the queue is full, and makes the queue last at least as long as that item.
_ADD = """
if redis.call('XLEN', KEYS[1]) >= tonumber(ARGV[1]) then return false end
local id = redis.call('XADD', KEYS[1], '*', ARGV[3], ARGV[4])
if redis.call('PTTL', KEYS[1]) < tonumber(ARGV[2]) then redis.call('PEXPIRE', KEYS[1], ARGV[2]) end
return id
"""


class RedisClient:
    def __init__(self, name: str, options: BatchOptions) -> None:
        assert options.broker
        self._broker, self._max_queue = Broker(options.broker, name), options.max_queue
        clients = self._broker.connect(), self._broker.connect()
        # It is for the workers to gather batches.
        at_once = replace(
            options, max_batch_size=_AT_ONCE, max_delay=0, cost=None, max_batch_cost=None
        )
        self.dispatcher = BatchDispatcher(name, at_once)
        self._id, self._numbers = secrets.token_hex(12), itertools.count()
        self._sent: dict[int, ItemCall] = {}
        self._entries: dict[int, bytes] = {}  # their ids in the stream, for the sender alone
        self._is_connected = True
        start_thread(f"inferry-send-{name}", lambda: self._send_all(clients[0]))
        start_thread(f"inferry-receive-{name}", lambda: self._receive_all(clients[1]))

    @property
    def state(self) -> State:
        if not self.dispatcher.is_open:
            return State.STOPPED
        return State.READY if self._is_connected else State.FAILED

    def wait_until_loaded(self) -> None:
        self._broker.require_reachable()

    def close(self, patience: float) -> None:
        self.dispatcher.close()

    def _send_all(self, client: Any) -> None:
        self.dispatcher.thread_ids.add(thread_id())
        swept = 0.0
        with client:
            while self.dispatcher.is_open:
                if batch := self.dispatcher.take(_SWEEP_SECONDS if self._entries else math.inf):
                    try:
                        self._send(client, batch)
                    except RedisError as error:
                        self._broker.reconnect_if_demoted(client, error)
                        self.dispatcher.fail(batch, UnavailableError(self._broker.trouble(error)))
                    del batch
                if monotonic() - swept >= _SWEEP_SECONDS:
                    swept = monotonic()
                    self._sweep(client)
            self._sweep(client)

    def _send(self, client: Any, batch: list[ItemCall]) -> None:
        pipeline, sent = client.pipeline(transaction=False), {}
        for call in batch:
            number, seconds = next(self._numbers), max(call.deadline - monotonic(), 0)
            try:
                value = messages.encode(call.item, "item")
            except Exception as error:
                self.dispatcher.fail([call], error)
                continue
            item = encode(messages.Item(self._id, number, seconds, call.priority, value))
            lifetime_ms = math.ceil(1000 * (seconds + limits.REDIS_ANSWER_SECONDS))
            pipeline.eval(_ADD, 1, self._broker.items, self._max_queue, lifetime_ms, FIELD, item)
            self._sent[number] = sent[number] = call
            self._entries[number] = b""
        for number, entry in zip(sent, pipeline.execute(), strict=True):
            if entry:
                self._entries[number] = entry
            else:
                full = f"The queue in Redis is full, at {self._max_queue} items (max_queue)."
                self.dispatcher.fail([sent[number]], QueueFullError(full))

    def _sweep(self, client: Any) -> None:
        """Takes back the items that are no longer wanted."""
        unwanted = []
        for number in list(self._entries):
            call = self._sent.get(number)
            if not (call and self.dispatcher.is_open and self.dispatcher.holds_any([call])):
                entry = self._entries.pop(number)
                if self._sent.pop(number, None) and entry:
                    unwanted.append(entry)
        if unwanted:
            with suppress(RedisError):  # they expire anyway
                key = self._broker.items
                client.pipeline(transaction=False).xdel(key, *unwanted).xack(
                    key, GROUP, *unwanted
                ).execute()

    def _receive_all(self, client: Any) -> None:
        self.dispatcher.thread_ids.add(thread_id())
        key, pause = self._broker.answers(self._id), Condition(self.dispatcher.lock)
        with client:
            while self.dispatcher.is_open:
                try:
                    if not self._is_connected:
                        self._is_connected = client.ping()
                    if first := client.blpop([key], BLOCK_SECONDS):
                        self._deliver(first[1])
                except RedisError as error:
                    self._broker.reconnect_if_demoted(client, error)
                    # What was on its way may have been lost, unless it left after Redis came back.
                    if self._is_connected:
                        self._is_connected = False
                        lost = list(self._sent.copy().values())
                        self.dispatcher.fail(lost, UnavailableError(self._broker.trouble(error)))
                    with self.dispatcher.lock:
                        pause.wait(0.1)

    def _deliver(self, content: bytes) -> None:
        calls, results = [], []
        with suppress(InferryError):  # it is none of our workers'
            for answer in messages.decode(content, list[messages.ItemAnswer]):
                if call := self._sent.pop(answer.number, None):
                    try:
                        if answer.error:
                            raise messages.rebuild(*answer.error)
                        results.append(messages.decode(answer.value))
                        calls.append(call)
                    except Exception as error:
                        self.dispatcher.fail([call], error)
        self.dispatcher.complete(calls, results)
