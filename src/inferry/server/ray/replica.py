"""A replica: the models and routes of one server, behind Serve's proxies."""

import asyncio
import os
from collections.abc import AsyncIterator, Sequence
from contextlib import aclosing
from dataclasses import replace
from typing import Any

import ray
from ray import serve

from inferry.core.errors import InferryError, LoadError, UnavailableError, quote
from inferry.core.machine import THREAD_BUDGET
from inferry.core.model import State
from inferry.core.scratch import remove_scratch_folders
from inferry.protocols.openai.responses.store import ResponseStore
from inferry.server.banner import banner
from inferry.server.middleware import AccessMiddleware
from inferry.server.ray.affinity import AffinityMiddleware, Bid, Request
from inferry.server.ray.app import ReplicaApp
from inferry.server.ray.peers import RayPeers
from inferry.server.ray.spec import ReplicaSpec
from inferry.server.startup import Startup
from inferry.transport.access import Access
from inferry.transport.asgi import Event, HttpReply

DEPLOYMENT = "Inferry"
# Serve would log each request twice, which takes time, and tell of each replica that starts.
QUIET = {"log_level": "WARNING", "enable_access_log": False}


def application(spec: ReplicaSpec, **options: Any) -> serve.Application:
    """A config file's `deployments` may override any of these settings."""
    settings, (least, most) = spec.config.settings, spec.replicas
    if least == most:
        options["num_replicas"] = most
    else:
        options["autoscaling_config"] = {
            "min_replicas": least,
            "initial_replicas": max(least, 1),  # so that a model which can't load says so at once
            "max_replicas": most,
            "target_ongoing_requests": settings.max_batch_size,
        }
    deployment = serve.deployment(
        serve.ingress()(Replica),
        name=DEPLOYMENT,
        ray_actor_options={"num_cpus": spec.cpus, "num_gpus": spec.gpus},
        # Serve's 5 would be the largest batch. Requests wait in the replicas, which batch them.
        max_ongoing_requests=settings.max_batch_size + settings.max_queue,
        max_queued_requests=settings.max_batch_size + settings.max_queue,
        graceful_shutdown_timeout_s=spec.drain_seconds,
        graceful_shutdown_wait_loop_s=0.5,
        health_check_period_s=2,  # which is how soon a dead replica is found
        logging_config=QUIET,
        **options,
    )
    bound: serve.Application = deployment.bind(spec)
    return bound


class Replica:
    """Serve sends it requests once its models have loaded."""

    def __init__(self, spec: ReplicaSpec) -> None:
        self._spec = spec
        self._watching: asyncio.Task[None] | None = None
        # Ray reserves a replica's CPUs, but doesn't hold it to them.
        resources = ray.get_runtime_context().get_assigned_resources()  # type: ignore[no-untyped-call]
        os.environ[THREAD_BUDGET] = str(max(1, int(resources.get("CPU", 0))))
        spec.start_logging()

    async def __serve_build_asgi_app__(self) -> AffinityMiddleware:
        self._peers = peers = RayPeers()
        ResponseStore.owner = peers.own_id
        config = self._spec.config
        try:
            self._spec.settle_in()
            self._access = _with_keys_of_node(self._spec.access)
            self._startup = startup = Startup(config)
            await startup.load()
        except InferryError as error:
            raise LoadError(str(error)) from None  # the one kind that the driver looks for
        self._watching = asyncio.create_task(startup.watch())
        self._app = ReplicaApp(
            startup.models, startup.repository, config.service, peers.replies, config.monitoring
        )
        guarded = AccessMiddleware(self._app, self._access, tells_id=False)  # Serve does
        self._affinity = AffinityMiddleware(guarded, self._access, peers)
        return self._affinity

    async def check_health(self) -> None:
        """Serve replaces a replica for which this raises."""
        for model in self._startup.models:
            if model.state is State.STOPPED:
                raise UnavailableError(f"The model {quote(model.name)} has stopped.")

    async def banner(self, url: str) -> str:
        return banner(self._startup.models, {"HTTP": url}, has_key=bool(self._access.key))

    async def own_reply(self, path: str) -> tuple[str, HttpReply]:
        return self._peers.own_id, await self._app.own_reply(path)

    async def bid(self, prefixes: Sequence[bytes]) -> Bid:
        return self._affinity.bid(prefixes)

    async def answer_peer(self, request: Request) -> AsyncIterator[list[Event]]:
        async with aclosing(self._affinity.answer_peer(request)) as batches:
            async for events in batches:
                yield events

    async def __del__(self) -> None:
        """Serve awaits this, once the requests in flight have finished."""
        if self._watching:
            self._watching.cancel()
            await self._startup.models.stop()
            await asyncio.to_thread(self._app.monitoring.close)
        remove_scratch_folders()


def _with_keys_of_node(access: Access) -> Access:
    """A config may have been built on a node that lacks the keys which this one has."""
    return replace(
        access,
        key=access.key or os.environ.get("INFERRY_API_KEY"),
        admin_key=access.admin_key or os.environ.get("INFERRY_ADMIN_KEY"),
    )
