import pytest
import zoo
from clients import inferry_serving


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    root = zoo.common(tmp_path_factory.mktemp("repository"))
    zoo.onnx_model(root, "graph", zoo.times(2))
    flags = ["--strict-model-config=false", "--allow-client-shm", "1", "--http-thread-count", "8"]
    with inferry_serving(root, *flags, "--http-max-input-size", "4000000") as clients:
        yield clients
