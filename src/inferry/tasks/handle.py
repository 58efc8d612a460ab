"""What the task classes share: a loaded model, which lives as long as they do."""

from __future__ import annotations

import weakref
from typing import TYPE_CHECKING, Generic

from inferry.core.model import C

if TYPE_CHECKING:
    from typing_extensions import Self


class ModelHandle(Generic[C]):
    def __init__(self, name: str, model: C) -> None:
        self._name, self._model = name, model
        # This also runs at exit, which must not find the model's thread in native code.
        self._finalizer = weakref.finalize(self, model.close)

    def close(self) -> None:
        """Fails the calls in flight, takes no more, and frees the model's memory."""
        self._finalizer()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        details = ", ".join(f"{key}={value!r}" for key, value in self._model.describe().items())
        return f"<{type(self).__name__} {self._name!r}: {details}>"
