"""Checked by mypy, and never run. An ignored error that doesn't occur is itself an error."""

from concurrent.futures import Future

from typing_extensions import assert_type

import inferry


@inferry.batched
def bare(texts: list[str]) -> list[float]:
    raise NotImplementedError


@inferry.batched(max_batch_size=8)
async def coroutine(texts: list[str]) -> tuple[int, ...]:
    raise NotImplementedError


class Model:
    def predict(self, images: list[bytes]) -> list[str]:
        raise NotImplementedError


class Owner:
    @inferry.batched(timeout=1)
    def method(self, numbers: list[int]) -> list[bool]:
        raise NotImplementedError


async def use() -> None:
    assert_type(bare("a"), float)
    assert_type(await coroutine.aio("a"), int)
    assert_type(Owner().method.submit(1), Future[bool])
    assert_type(inferry.batched(Model, workers=2).map([b""]), list[str])
    bare(1)  # type: ignore[arg-type]
    inferry.batched(max_batch_sise=1)  # type: ignore[call-overload]
