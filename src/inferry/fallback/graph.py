"""A graph for any checkpoint: the engine's own, or else one that stands for transformers."""

import logging
from collections.abc import Sequence

from inferry.core.errors import LoadError, UnimplementedError
from inferry.engine import recording
from inferry.engine.checkpoint import Checkpoint
from inferry.engine.executors.base import Executor
from inferry.engine.graph import Graph
from inferry.engine.image_processing import takes_images
from inferry.engine.loading import ForeignGraph, Settings
from inferry.engine.models.outputs import Output
from inferry.engine.operations import Lookup
from inferry.fallback.executor import Session, TransformersExecutor
from inferry.fallback.messages import LoadRequest, WholeModel

log = logging.getLogger("inferry")


def record(
    checkpoint: Checkpoint, settings: Settings, output: Output, tokens: Sequence[int] = ()
) -> Graph:
    try:
        return recording.record(checkpoint, output, tokens)
    except UnimplementedError as lack:
        recording.check_fallback(checkpoint, lack)
        trusts, reads_images = settings.trust_remote_code, takes_images(checkpoint.config)
        if reads_images and output is not Output.CLASSES:
            raise
        request = LoadRequest(checkpoint.path, output, tokens, trusts, reads_images)
        return TransformersGraph(Session(request, first_sentence(lack)))


def first_sentence(lack: UnimplementedError) -> str:
    return str(lack).partition(". ")[0].removesuffix(".") + "."


class TransformersGraph(ForeignGraph):
    def __init__(self, session: Session) -> None:
        self.session, sizes = session, session.sizes
        encoder = None if sizes.start_token is None else Graph(sizes.context)
        super().__init__(sizes.context, encoder, sizes.start_token or 0)
        self._add(WholeModel(self._new(sizes.width)))

    def table_size(self, by: Lookup) -> int:
        sizes = self.session.sizes
        return {"token": sizes.vocabulary, "type": sizes.types, "position": sizes.context}[by]

    def new_executor(self, settings: Settings, threads: int) -> Executor:
        session, precision = self.session, settings.precision
        if settings.draft_model or settings.cache_precision:
            name = "speculate" if settings.draft_model else "cache_precision"
            raise LoadError(f"{session.lack} On transformers, it can't run with that {name}.")
        if precision.startswith("int"):  # a server's other models may well want it
            log.warning("transformers has no %s, so this model runs in bf16.", precision)
            precision = "bf16"
        executor = TransformersExecutor(
            session, self.operations, precision, threads, settings.device
        )
        log.warning(
            "%s So %s runs on transformers: %s.",
            *(session.lack, session.request.folder, executor.describe()["slow_path"]),
        )
        return executor
