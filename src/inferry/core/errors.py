"""Errors, each carrying the HTTP status that it is answered with."""

import re
import reprlib

_SHORT = reprlib.Repr()
_SHORT.maxstring = _SHORT.maxother = 80
_UNPRINTABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028\u2029\ud800-\udfff]")


def quote(value: object) -> str:
    """A user's value, fit for a message: escaped, and cut if it is long."""
    return _SHORT.repr(value)


def printable(text: str) -> str:
    """With escapes for all that could command a terminal. Tabs and line feeds stay."""
    return _UNPRINTABLE.sub(lambda found: ascii(found[0])[1:-1], text)


class InferryError(Exception):
    """The base of every error that Inferry raises on purpose."""

    status = 500
    code: str | None = None

    def __init__(self, message: str, *, param: str | None = None) -> None:
        super().__init__(message)
        self.param = param


class LoadError(InferryError):
    """A model can't be found, read or run with the settings given."""

    status = 503


class UnimplementedError(LoadError):
    """A checkpoint asks for something that the engine lacks."""


class ChangedFileError(LoadError):
    """A worker can't be replaced by one that would give the same answers."""

    def __init__(self, file: object) -> None:
        super().__init__(
            f"{file} has changed since the model was loaded, so no worker can be started for it. "
            "Load the model again."
        )


class WorkerError(InferryError):
    """The worker that had the item died or hung, or its error couldn't be passed on as it was."""


class ResultError(InferryError):
    """A model returned something other than what it must."""


class DeadlineError(InferryError, TimeoutError):
    """The call's timeout has passed."""

    status = 504


class InvalidRequestError(InferryError, ValueError):
    """The request can't be answered as it stands."""

    status = 400


class ContextLengthError(InvalidRequestError):
    code = "context_length_exceeded"


class TooLargeError(InvalidRequestError):
    status = 413


class TooSlowError(InvalidRequestError):
    status = 408


class UnauthorizedError(InferryError):
    status = 401
    code = "invalid_api_key"


class ForbiddenError(InferryError):
    status = 403


class NotFoundError(InferryError):
    status = 404


class UnknownModelError(NotFoundError):
    code = "model_not_found"


class WrongMethodError(InferryError):
    status = 405

    def __init__(self, path: str, allowed: str) -> None:
        super().__init__(f"{quote(path)} takes {allowed} requests.")
        self.allowed = allowed


class QueueFullError(InferryError):
    """The request was not accepted. It may be sent again later."""

    status = 429
    code = "queue_full"


class UnavailableError(InferryError):
    """The model is still loading, or is stopping."""

    status = 503


class UnsupportedError(InferryError):
    status = 501


class ModelError(InferryError):
    """An error that a model gave as its answer, of one of the kinds that Triton tells apart."""

    def __init__(self, message: str, kind: str = "INTERNAL") -> None:
        super().__init__(message)
        self.kind, self.status = kind, _STATUSES.get(kind, 400)


_STATUSES = {"INTERNAL": 500, "NOT_FOUND": 404, "UNAVAILABLE": 503, "UNSUPPORTED": 501}
_KINDS = {status: kind for kind, status in _STATUSES.items()} | {
    429: "UNAVAILABLE",
    504: "UNAVAILABLE",
}


def kind_of(error: InferryError) -> str:
    """Triton's name for an error of this kind."""
    return error.kind if isinstance(error, ModelError) else _KINDS.get(error.status, "INVALID_ARG")


def missing_extra(what: str, extra: str) -> LoadError:
    return LoadError(f"{what} needs Inferry's `{extra}` extra: pip install 'inferry[{extra}]'")
