"""The KServe v2 protocol, with Triton's extensions."""

from inferry.core.tensors import DTYPES
from inferry.protocols.openapi.vocabulary import (
    ANYTHING,
    BOOLEAN,
    BYTES,
    EVENTS,
    INTEGER,
    OBJECT,
    STRING,
    ApiOperation,
    array,
    named,
    one_of,
    record,
)

TAG, ERROR = "KServe", record({"error": STRING})

_SPEC = {"name": STRING, "datatype": one_of(*DTYPES), "shape": array(INTEGER)}
_TENSORS, _SPECS = array(named("Tensor")), array(record(_SPEC))
_PARAMETERS = record({}, parameters=OBJECT)
_REGIONS = array(record({"name": STRING, "key": STRING, "offset": INTEGER, "byte_size": INTEGER}))

SCHEMAS = {
    "Tensor": record(_SPEC, data=array(ANYTHING), parameters=OBJECT),
    "InferRequest": record(
        {"inputs": _TENSORS},
        outputs=array(record({"name": STRING}, parameters=OBJECT)),
        id=STRING,
        parameters=OBJECT,
    ),
    "InferResponse": record(
        {"model_name": STRING, "model_version": STRING, "outputs": _TENSORS},
        id=STRING,
        parameters=OBJECT,
    ),
    "ModelMetadata": record(
        {"name": STRING, "versions": array(STRING), "platform": STRING}
        | {"inputs": _SPECS, "outputs": _SPECS}
    ),
    "Statistics": record({"model_stats": array(record({"name": STRING, "version": STRING}))}),
}
_OF_A_MODEL = [
    ApiOperation("GET", "", "Describe a model's tensors", None, named("ModelMetadata")),
    ApiOperation("GET", "/ready", "200 if the model is ready", is_a_check=True),
    ApiOperation("GET", "/config", "Its completed configuration", None, record({"name": STRING})),
    ApiOperation("GET", "/stats", "Its counts and times", None, named("Statistics")),
    ApiOperation(
        "POST",
        "/infer",
        "Run it. Raw tensors may follow Inference-Header-Content-Length bytes of JSON",
        named("InferRequest"),
        named("InferResponse"),
        (BYTES,),
        (BYTES,),
    ),
    ApiOperation("POST", "/generate", "Run it on a flat object of inputs", OBJECT, OBJECT),
    ApiOperation("POST", "/generate_stream", "Stream its responses", OBJECT, None, (), (EVENTS,)),
]
_SHARED = "/v2/systemsharedmemory"

OPERATIONS = [
    ApiOperation(
        "GET",
        "/v2",
        "Describe the server",
        None,
        record({"name": STRING, "version": STRING, "extensions": array(STRING)}),
    ),
    ApiOperation("GET", "/v2/health/live", "200 while the server runs"),
    ApiOperation("GET", "/v2/health/ready", "200 if the models are ready", is_a_check=True),
    ApiOperation("GET", "/v2/models/stats", "Every model's figures", None, named("Statistics")),
    *(
        each._replace(path=f"/v2/models/{{model}}{version}{each.path}")
        for version in ("", "/versions/{version}")
        for each in _OF_A_MODEL
    ),
    ApiOperation(
        "POST",
        "/v2/repository/index",
        "List the models, loaded or not",
        record({}, ready=BOOLEAN),
        array(record({"name": STRING}, version=STRING, state=STRING, reason=STRING)),
    ),
    ApiOperation("POST", "/v2/repository/models/{model}/load", "Load or reload", _PARAMETERS),
    ApiOperation("POST", "/v2/repository/models/{model}/unload", "Unload", _PARAMETERS),
    ApiOperation(
        "POST",
        f"{_SHARED}/region/{{region}}/register",
        "Register shared memory, given --allow-client-shm",
        record({"key": STRING, "byte_size": INTEGER}, offset=INTEGER),
    ),
    *(
        operation
        for path, which in ((_SHARED, "every region"), (f"{_SHARED}/region/{{region}}", "a region"))
        for operation in (
            ApiOperation("GET", f"{path}/status", f"Describe {which}", None, _REGIONS),
            ApiOperation("POST", f"{path}/unregister", f"Let go of {which}"),
        )
    ),
]
