"""Which route a path takes, when a model's name looks like a part of a path."""

import pytest
from starlette.testclient import TestClient

import inferry

NAMES = ["org/name@main", "name:8b", "a {name} é", "a/versions/b/c"]


@pytest.fixture(scope="module")
def client():
    def signing(name):
        return inferry.batched(lambda items: [[name] for _ in items])

    functions = {name: signing(name) for name in NAMES}
    yield TestClient(inferry.Server(functions).asgi)
    for function in functions.values():
        function.close()


@pytest.mark.parametrize("name", NAMES)
def test_every_protocol_finds_a_model_with_an_odd_name(client, name):
    for path in ("/predict/{}", "/predictions/{}", "/predictions/{}/1.0/", "/models/{}/invoke"):
        assert client.post(path.format(name), json=0).json() == [name]
    for version in ("", "/versions/1"):
        assert client.get(f"/v1/models/{name}{version}").json()["id"] == name
        answer = client.post(f"/v1/models/{name}{version}:predict", json={"instances": [0]})
        assert answer.json() == {"predictions": [[name]]}
        assert client.get(f"/v2/models/{name}{version}/ready").status_code == 200


@pytest.mark.parametrize(
    ("method", "path", "allowed"),
    [
        ("GET", "/v2/models/name:8b/infer", "POST"),  # and not the metadata of "name:8b/infer"
        ("GET", "/v1/models/name:8b:predict", "POST"),
        ("POST", "/v2/health/live", "GET"),
        ("GET", "/predictions/name:8b", "POST, PUT"),
    ],
)
def test_a_wrong_method_is_refused_by_the_first_path_that_matches(client, method, path, allowed):
    response = client.request(method, path)
    assert (response.status_code, response.headers["allow"]) == (405, allowed)
