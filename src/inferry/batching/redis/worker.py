"""The worker's side: items from Redis go through an ordinary batcher, and their answers go back.

Redis knows which worker holds an item, and since when. A worker renews its claims every second, so
a claim that has grown old is a dead worker's.
"""

import logging
import secrets
import threading
from collections import defaultdict
from concurrent.futures import Future, wait
from time import monotonic
from typing import Any, NamedTuple

from msgspec.msgpack import encode

from inferry.batching.batcher import Batcher
from inferry.batching.redis import messages
from inferry.batching.redis.broker import (
    BLOCK_SECONDS,
    FIELD,
    GROUP,
    Broker,
    RedisError,
    ResponseError,
)
from inferry.core import limits
from inferry.core.errors import InferryError, InvalidRequestError, WorkerError

log = logging.getLogger("inferry")

_RENEW_SECONDS, _DEAD_MS = 1, 5000
_LAST_TRY = 3  # in a batch, in a batch again, and then alone
# For a queue that a worker has made, and no caller has yet given a lifetime.
_EXPIRE = "if redis.call('TTL', KEYS[1]) == -1 then redis.call('EXPIRE', KEYS[1], ARGV[1]) end"


class _StreamEntry(NamedTuple):
    id: bytes
    content: bytes
    tries: int = 0  # before this one


class BrokerWorker:
    def __init__(self, function: Batcher) -> None:
        self._options = options = function.options
        if not options.broker:
            raise InvalidRequestError(
                f'{function.name} has no broker. Write @inferry.batched(broker="redis://HOST").'
            )
        self.broker, self._local = Broker(options.broker, function.name), function.local()
        self._id = secrets.token_hex(12)
        self._held: set[bytes] = set()
        self._gathering = threading.Lock()  # so that idle threads don't split a batch
        self._stopping, self._stopped = threading.Event(), threading.Event()
        self._next_search = 0.0

    def start(self) -> None:
        """Raises if Redis can't be reached, or the model can't be loaded."""
        self.broker.require_reachable()
        self._local.start(wait=True)

    def run(self) -> None:
        """Until `stop`, and then until the batches in hand have been answered."""
        count = self._options.workers or 1
        threads = [threading.Thread(target=self._work, daemon=True) for _ in range(count)]
        for thread in (*threads, threading.Thread(target=self._renew_claims, daemon=True)):
            thread.start()
        try:
            for thread in threads:
                thread.join()
        finally:
            self._stopping.set()
            self._stopped.set()
            self._local.close()

    def stop(self) -> None:
        self._stopping.set()

    def _work(self) -> None:
        client, is_connected = self.broker.connect(), True
        while not self._stopping.is_set():
            entries: list[_StreamEntry] = []
            try:
                with self._gathering:
                    self._gather(client, entries)
                if entries:
                    self._answer(client, entries)
                is_connected = True
            except RedisError as error:
                if isinstance(error, ResponseError) and self._mend_group(client, error):
                    continue
                self.broker.reconnect_if_demoted(client, error)
                if is_connected:
                    log.warning("%s Trying again.", self.broker.trouble(error))
                is_connected = False
                self._stopping.wait(0.25)
            finally:
                self._held.difference_update(entry.id for entry in entries)

    def _mend_group(self, client: Any, error: Exception) -> bool:
        """The queue is new, or has expired, or Redis has lost it."""
        if not str(error).startswith(("NOGROUP", "UNBLOCKED")):
            return False
        try:
            client.xgroup_create(self.broker.items, GROUP, "0", mkstream=True)
            client.eval(_EXPIRE, 1, self.broker.items, limits.REDIS_LONGEST_CALL_SECONDS)
        except RedisError as refusal:
            self.broker.reconnect_if_demoted(client, refusal)
            return str(refusal).startswith("BUSYGROUP")  # another worker was first
        return True

    def _gather(self, client: Any, entries: list[_StreamEntry]) -> None:
        if self._stopping.is_set():
            return
        if monotonic() >= self._next_search:
            entries += self._take_over(client)
            self._next_search = 0 if entries else monotonic() + _RENEW_SECONDS
        size, until = self._options.max_batch_size, monotonic() + BLOCK_SECONDS
        is_new = not entries
        self._held.update(entry.id for entry in entries)
        while is_new and len(entries) < size and (seconds := until - monotonic()) > 0:
            block_ms = max(1, round(1000 * min(seconds, BLOCK_SECONDS)))
            streams = {self.broker.items: ">"}
            for _, found in client.xreadgroup(
                GROUP, self._id, streams, size - len(entries), block_ms
            ):
                if not entries:
                    until = monotonic() + self._options.max_delay
                entries += [_StreamEntry(id, fields.get(FIELD, b"")) for id, fields in found]
                self._held.update(id for id, _ in found)

    def _take_over(self, client: Any) -> list[_StreamEntry]:
        key, size = self.broker.items, self._options.max_batch_size
        pending = client.xpending_range(key, GROUP, "-", "+", size, idle=_DEAD_MS)
        tries = {each["message_id"]: each["times_delivered"] for each in pending}
        if not tries:
            return []
        suspects = [id for id, count in tries.items() if count >= _LAST_TRY - 1]
        claimed = client.xclaim(key, GROUP, self._id, _DEAD_MS, suspects[:1] or list(tries))
        return [
            _StreamEntry(id, fields.get(FIELD, b""), tries[id]) for id, fields in claimed if fields
        ]

    def _answer(self, client: Any, entries: list[_StreamEntry]) -> None:
        seconds, microseconds = client.time()
        started: list[tuple[messages.Item, Future[Any]]] = []
        with self._local.workers().dispatcher.lock:  # so that they leave as one batch
            for entry in entries:
                age = seconds + microseconds / 1e6 - int(entry.id.partition(b"-")[0]) / 1e3
                try:
                    item = messages.decode(entry.content, messages.Item)
                except InferryError as error:
                    log.warning("Dropped an item. %s", error)
                    continue
                if item.seconds > age:
                    started.append((item, self._submit(item, item.seconds - age, entry.tries)))
        wait([future for _, future in started])
        answers: defaultdict[str, list[messages.ItemAnswer]] = defaultdict(list)
        for item, future in started:
            answers[item.caller].append(_as_answer(item.number, future))
        ids, key = [entry.id for entry in entries], self.broker.items
        transaction = client.pipeline().xack(key, GROUP, *ids).xdel(key, *ids)
        for caller, own in answers.items():
            transaction.rpush(self.broker.answers(caller), encode(own))
            transaction.expire(self.broker.answers(caller), limits.REDIS_ANSWER_SECONDS)
        transaction.execute()

    def _submit(self, item: messages.Item, seconds: float, tries: int) -> Future[Any]:
        try:
            if tries >= (_LAST_TRY if self._options.retry else 1):
                raise WorkerError(f"{tries} worker(s) of {self._local.name} died with this item.")
            return self._local.submit(messages.decode(item.value), seconds, item.priority, self)
        except Exception as error:
            failed: Future[Any] = Future()
            failed.set_exception(error)
            return failed

    def _renew_claims(self) -> None:
        client = self.broker.connect()
        while not self._stopped.wait(_RENEW_SECONDS):
            if held := list(self._held.copy()):
                try:
                    client.xclaim(self.broker.items, GROUP, self._id, 0, held, justid=True)
                except RedisError as error:
                    self.broker.reconnect_if_demoted(client, error)


def _as_answer(number: int, future: Future[Any]) -> messages.ItemAnswer:
    try:
        return messages.ItemAnswer(number, messages.encode(future.result(), "result"))
    except BaseException as error:
        return messages.ItemAnswer(number, messages.NOTHING, messages.describe(error))
