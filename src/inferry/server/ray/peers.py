"""Calls from a replica to the others of its deployment."""

import asyncio
import uuid
from collections.abc import AsyncGenerator, Collection, Sequence
from typing import Any, cast

from ray import serve
from ray.exceptions import RayError
from ray.serve._private.common import RequestMetadata
from ray.serve.request_router import PendingRequest, RunningReplica

from inferry.core.errors import UnavailableError
from inferry.server.ray.affinity import Bid, Request
from inferry.transport.asgi import Event, HttpReply

_BID_SECONDS = 2
_REPORT_SECONDS = 10


class RayPeers:
    """A handle can't call a replica that its caller names, so this goes beneath the handle."""

    def __init__(self) -> None:
        own = serve.get_replica_context()
        self.own_id: str = own.replica_id.unique_id
        handle = serve.get_deployment_handle(own.deployment, own.app_name)
        self._handle = cast(Any, handle)
        self._router = self._handle._init_router()._asyncio_router  # which follows the replicas
        self._late: dict[str, asyncio.Task[Bid | None]] = {}

    def ids(self) -> Collection[str]:
        return self._replicas().keys()

    async def bids(self, prefixes: Sequence[bytes]) -> dict[str, Bid]:
        """One that is late isn't asked again until it has answered: its node may be lost."""
        self._late = {name: task for name, task in self._late.items() if not task.done()}
        asked = {
            name: asyncio.create_task(_bid(replica, prefixes))
            for name, replica in self._replicas().items()
            if name not in self._late
        }
        if asked:
            await asyncio.wait(asked.values(), timeout=_BID_SECONDS)
        self._late |= {name: task for name, task in asked.items() if not task.done()}
        return {name: bid for name, task in asked.items() if task.done() and (bid := task.result())}

    async def forward(self, replica: str, request: Request) -> AsyncGenerator[list[Event], None]:
        if not (found := self._replicas().get(replica)):
            raise UnavailableError(f"The replica {replica} is gone.")
        call = _call("answer_peer", request, is_streaming=True)
        result: Any = found.try_send_request(call, with_rejection=True)
        try:
            if not (await result.get_rejection_response()).accepted:
                raise UnavailableError(f"The replica {replica} is full.")
            while events := await anext(result, None):
                yield events
        except RayError as error:
            raise UnavailableError(f"The replica {replica} failed.") from error
        except BaseException:  # as when the client has left
            result.cancel()
            raise

    async def replies(self, path: str) -> dict[str, HttpReply]:
        """Every replica's own, this one's included. A replica that has died is left out."""
        asked = self._handle.broadcast("own_reply", path)
        try:
            outcomes = await asked.results_async(timeout_s=_REPORT_SECONDS, return_exceptions=True)
        except TimeoutError:
            raise UnavailableError(f"A replica didn't answer within {_REPORT_SECONDS} s.") from None
        return dict(each for each in outcomes if not isinstance(each, BaseException))

    def _replicas(self) -> dict[str, RunningReplica]:
        router = self._router._request_router  # None until the controller has been heard from
        running = router.curr_replicas.copy() if router else {}  # another thread changes it
        return {
            x.unique_id: replica for x, replica in running.items() if x.unique_id != self.own_id
        }


async def _bid(replica: RunningReplica, prefixes: Sequence[bytes]) -> Bid | None:
    result: Any = replica.try_send_request(_call("bid", prefixes), with_rejection=False)
    try:
        bid: Bid = await result.get_async()
    except RayError:
        return None
    return bid


def _call(method: str, argument: object, *, is_streaming: bool = False) -> PendingRequest:
    name = uuid.uuid4().hex
    metadata = RequestMetadata(name, name, call_method=method, is_streaming=is_streaming)
    return PendingRequest([argument], {}, metadata)
