"""What `deploy/` asks of the server, short of a container. `test_ray.py` deploys the RayService."""

import os
import re
from pathlib import Path

import pytest
import yaml
import zoo
from support import serving

from inferry.cli.ray import build
from inferry.core.errors import LoadError

DEPLOY = Path(__file__).parents[1] / "deploy"


def spec_of(name):
    return next(yaml.safe_load_all((DEPLOY / name).read_text()))["spec"]


def test_the_images_last_user_is_a_number_and_not_root():
    user = re.findall(r"^USER (\d+)", (DEPLOY / "Dockerfile").read_text(), re.MULTILINE)[-1]
    pod = spec_of("deployment.yaml")["template"]["spec"]
    assert 0 < int(user) == pod["securityContext"]["fsGroup"]


@pytest.mark.parametrize("name", ["deployment.yaml", "serving-runtime.yaml"])
def test_a_manifests_arguments_start_a_server_that_passes_its_probes(name, llama, tmp_path):
    spec = spec_of(name)
    [container] = spec.get("template", {"spec": spec})["spec"]["containers"]
    command, *arguments = container["args"]
    http_port = int(re.search(r"--http-port=(\d+)", " ".join(arguments))[1])
    zoo.onnx_model(tmp_path, "double", zoo.times(2))
    for theirs, ours in (("/mnt/models", tmp_path), (r"\w+/Smol.*", llama), (r"(?<=-port=)\d+", 0)):
        arguments = [re.sub(theirs, str(ours), each) for each in arguments]
    secrets = {each["name"]: "secret" for each in container.get("env", ())}
    ports = {each["name"]: each["containerPort"] for each in container.get("ports", ())}
    probes = [value["httpGet"] for key, value in container.items() if key.endswith("Probe")]
    assert {ports.get(probe["port"], probe["port"]) for probe in probes} == {http_port}
    assert command == "serve"
    with serving(*arguments, env=os.environ | secrets) as served:
        assert {served.http.get(probe["path"]).status_code for probe in probes} == {200}
        assert served.http.get("/v1/models").status_code == (401 if secrets else 200)


@pytest.mark.parametrize(
    ("args", "cause"),
    [
        ({"precison": "int8"}, "No such option.*--precison"),
        ({"max_queue": "many"}, "Invalid value for '--max-queue'"),
        ({"precision": {"a": 1}}, "must be text, a number or a list"),
        ({"log_requests": "often"}, "must be true or false"),
        ({"models": []}, "Name a model"),
        ({"replicas": "4-2"}, "a range such as 1-8"),
        ({"replicas": 0}, "a count from 1"),
        ({"threads": 0}, "1 or more"),
        ({"device": "cuda:1"}, "Ray chooses"),
        ({"api_key": "secret"}, "Set INFERRY_API_KEY on the nodes"),
        ({"tls-cert": "cert.pem"}, "http_options"),
        ({"grpc_port": 8001}, "only the HTTP routes"),
        ({"metrics_port": 8002}, "every replica"),
        ({"allow_http": False}, "serves only HTTP"),
        ({"allow_grpc": False, "allow_client_shm": True}, "another machine"),
        ({"echo": False, "spool": "."}, "--spool .* one machine"),
        ({"log_file": "log"}, "on its node"),
    ],
)
def test_what_a_config_of_serves_may_not_say(args, cause):
    with pytest.raises(LoadError, match=cause):
        build({"models": "model.onnx", **args})
