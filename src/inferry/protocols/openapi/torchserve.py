"""TorchServe's inference API."""

from inferry.protocols.openapi.vocabulary import (
    ANYTHING,
    BYTES,
    INTEGER,
    STRING,
    ApiOperation,
    Schema,
    either,
    one_of,
    record,
)

_HEALTH = record({"status": one_of("Healthy", "Unhealthy")})

TAG = "TorchServe"
ERROR = either(record({"code": INTEGER, "type": STRING, "message": STRING}), _HEALTH)

SCHEMAS: dict[str, Schema] = {}

OPERATIONS = [
    ApiOperation("GET", "/ping", "200 if the server is ready, and else 500", None, _HEALTH),
    *(
        ApiOperation(
            "POST",
            path,
            summary,
            ANYTHING,
            ANYTHING,
            other_bodies=(BYTES, "text/plain", "multipart/form-data"),
            other_answers=(BYTES, "text/plain"),
        )
        for path, summary in {
            "/predictions/{model}": "Run one instance. PUT works too, and a version may follow",
            "/models/{model}/invoke": "The same, as SageMaker calls one of several models",
            "/invocations": "The same, for the only model, or the one in ?model_name=",
        }.items()
    ),
]
