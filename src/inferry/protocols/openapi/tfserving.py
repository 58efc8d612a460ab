"""TensorFlow Serving's REST API. `GET /v1/models/{model}` has its status too."""

from inferry.protocols.openapi.vocabulary import (
    ANYTHING,
    OBJECT,
    STRING,
    ApiOperation,
    Schema,
    array,
    either,
    record,
)

TAG, ERROR = "TF Serving", record({"error": STRING})

SCHEMAS: dict[str, Schema] = {}

_STATUS = record({"model_version_status": array(record({"version": STRING, "state": STRING}))})
_METADATA = record({"model_spec": OBJECT, "metadata": OBJECT})
_REQUEST = either(record({"instances": array(ANYTHING)}), record({"inputs": ANYTHING}))
_ANSWER = either(record({"predictions": array(ANYTHING)}), record({"outputs": ANYTHING}))
_VERSIONS = (
    "/v1/models/{model}/versions/{version}",
    "/v1/models/{model}/labels/{version}",
    "/v1/model/{model}/version/{version}",
)

OPERATIONS = [
    *(ApiOperation("GET", path, "A version's status", None, _STATUS) for path in _VERSIONS),
    *(
        operation
        for path in ("/v1/models/{model}", "/v1/model/{model}", *_VERSIONS)
        for operation in (
            ApiOperation("GET", f"{path}/metadata", "A model's signature", None, _METADATA),
            ApiOperation("POST", f"{path}:predict", "Run rows, or columns", _REQUEST, _ANSWER),
        )
    ),
]
