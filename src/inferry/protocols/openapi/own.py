"""Batched functions, health and metrics."""

from inferry.core.model import State
from inferry.protocols.openapi.vocabulary import (
    ANYTHING,
    BOOLEAN,
    OBJECT,
    ApiOperation,
    either,
    named,
    one_of,
    record,
)

TAG, ERROR = "Inferry", either(named("Error"), named("Health"))

_STATES = {**OBJECT, "additionalProperties": one_of(*(state.value for state in State))}
SCHEMAS = {"Health": record({"ready": BOOLEAN, "models": _STATES})}

OPERATIONS = [
    ApiOperation("POST", "/predict/{model}", "Give a function one item", ANYTHING, ANYTHING),
    ApiOperation(
        "GET", "/health", "200 if every model is ready, and else 503", None, named("Health")
    ),
    ApiOperation("GET", "/metrics", "Figures for Prometheus", other_answers=("text/plain",)),
    ApiOperation("GET", "/openapi.json", "This description", None, OBJECT),
]
