"""schemathesis, on the server's own description of itself."""

import hypothesis.strategies as st
import pytest
import requests
import schemathesis
from fuzz.noise import fuzzing
from hypothesis import given
from schemathesis.specs.openapi.checks import content_type_conformance, response_schema_conformance

MODELS = {
    "completions": ["tiny", "bart"],
    **dict.fromkeys(["responses", "messages", "count_tokens", "chat", "generate"], ("tiny",)),
    **dict.fromkeys(["tokenize", "detokenize", "show"], ("tiny", "embed", "utc")),
    **dict.fromkeys(["embeddings", "embed"], ("embed",)),
    "predict": ["nli"],
    "rerank": ["rerank"],
    "classify": ["nli"],
    "zero-shot": ["nli", "utc"],
}
ANY_MODEL = ["pair", "text", "echo", "same", "tiny", "embed", "utc"]


@pytest.fixture(scope="module")
def operations(whole_server):
    schema = schemathesis.openapi.from_dict(whole_server.http.get("/openapi.json").json())
    return [each.ok() for each in schema.get_all_operations()]


@pytest.fixture(scope="module")
def session():
    with requests.Session() as made:
        made.trust_env = False
        yield made


@pytest.mark.parametrize("mode", schemathesis.GenerationMode)
@fuzzing(90, share=0.4)
@given(st.data())
def test_no_request_is_the_servers_fault(whole_server, operations, session, mode, data):
    is_valid = mode is schemathesis.GenerationMode.POSITIVE
    chosen = [each for each in operations if is_valid or each.body]
    operation = data.draw(st.sampled_from(chosen), label="operation")
    case = data.draw(operation.as_strategy(generation_mode=mode))
    # Left to chance, no name would be a model's.
    if data.draw(st.integers(0, 9)) < 9:
        names = MODELS.get(operation.path.rpartition("/")[2])
        if "{model}" in operation.path:
            case.path_parameters |= {"model": data.draw(st.sampled_from(ANY_MODEL)), "version": "1"}
        elif names and isinstance(case.body, dict):
            case.body["model"] = data.draw(st.sampled_from(names))
    reply = case.call(base_url=whole_server.url, session=session)
    # Shared memory is off, and models are loaded only at the start.
    is_off = reply.status_code in (501, 503) and any(
        word in operation.path for word in ("sharedmemory", "repository/models")
    )
    assert reply.status_code < 500 or is_off, reply.text
    case.validate_response(reply, checks=[content_type_conformance, response_schema_conformance])
