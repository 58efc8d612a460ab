"""The log tells the true cause, in the format asked for, and never holds the server up."""

import json
import subprocess

import zoo
from support import INFERRY, serving, wait_until

LOGGING = "import logging, warnings; logging.info('a\\nb'); warnings.warn('careful')\n"


def test_a_log_that_nobody_reads_loses_lines_and_nothing_else(tmp_path):
    (tmp_path / "loud.py").write_text("def fail(items): raise ValueError('x' * 200_000)")
    with serving(f"{tmp_path}/loud.py:fail", stderr=subprocess.PIPE) as served:
        for _ in range(40):
            assert served.http.post("/predict/fail", json=1).status_code == 500
        assert served.metric("inferry_log_lines_dropped_total") > 10
        served.process.terminate()
        assert served.process.wait(30) == 0


def test_in_json_every_line_is_json(tmp_path):
    model = zoo.python(tmp_path / "models", "m", "scale", zoo.SCALE) / "1/model.py"
    model.write_text(model.read_text() + LOGGING)
    flags = ["--log-format=json", "--model-repository", tmp_path / "models"]
    with (log := tmp_path / "log").open("w") as stream, serving(*flags, stderr=stream) as served:
        wait_until(lambda: "Loaded" in log.read_text())
    assert "Ready at" in json.loads(served.banner)["message"]
    messages = [json.loads(line)["message"] for line in log.read_text().splitlines()]
    assert any(each.endswith("a\nb") for each in messages)
    assert any("careful" in each for each in messages)

    command = [*INFERRY, "serve", "./absent", "--log-format=json", "--http-port=0"]
    failed = subprocess.run(command, capture_output=True, text=True)
    *_, last = map(json.loads, (failed.stdout + failed.stderr).splitlines())
    assert (failed.returncode, last["level"]) == (1, "error")
    assert "no folder './absent'" in last["message"]


def test_one_bad_model_among_several_is_named_and_may_be_left_out(llama):
    command = [*INFERRY, "serve", llama, "bad=./absent", "--http-port=0"]
    error = subprocess.run(command, capture_output=True, text=True).stderr
    assert "bad failed to load. There is no folder" in error
    assert "--exit-on-error=false" in error
    with serving("bad=./absent", llama, "--exit-on-error=false") as served:
        replies = [
            served.http.post("/v1/completions", json={"model": name, "prompt": "a"})
            for name in ("tiny", "bad")
        ]
    assert [each.status_code for each in replies] == [200, 503]
    assert "There is no folder" in replies[1].text
