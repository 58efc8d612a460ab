"""OpenAI's errors, whose shape is also that of every route without one of its own."""

from inferry.core.bodies import Json
from inferry.core.errors import InferryError


def error_json(error: InferryError) -> Json:
    if error.status == 429:
        kind = "rate_limit_error"
    else:
        kind = "invalid_request_error" if error.status < 500 else "server_error"
    return {
        "error": {"message": str(error), "type": kind, "param": error.param, "code": error.code}
    }
