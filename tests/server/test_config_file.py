"""`inferry serve --config`."""

import os
import shutil

import pytest
from click.testing import CliRunner
from support import serving

from inferry.cli import app

CONFIG = """
precision = "int8"
max-batch-size = 3
step_tokens = 11
log-requests = true
Allow-Origin = ["https://a.example"]

[models.plain]
source = "tiny"

[models.own]
source = "tiny"
precision = "fp32"
cache-tokens = 64
speculate = "off"
on-demand = true
keep-alive = "1h"

[models.own.sampling]
max_tokens = 2
"""


def test_a_flag_beats_a_variable_and_that_the_file(llama, tmp_path):
    shutil.copytree(llama, tmp_path / "tiny")
    (file := tmp_path / "inferry.toml").write_text("\ufeff" + CONFIG.replace("\n", "\r\n"))
    env = {**os.environ, "INFERRY_CACHE_TOKENS": "96", "INFERRY_SPECULATE": "off"}
    with serving("--config", file, "--speculate", "lookup", env=env) as server:
        assert "own: loads on demand" in server.banner
        asked = {
            "messages": [{"role": "user", "content": "Hi"}],
            "extra_body": {"ignore_eos": True},
        }
        chat = server.client.chat.completions.create
        assert chat(model="own", **asked).usage.completion_tokens == 2
        assert chat(model="own", max_tokens=4, **asked).usage.completion_tokens == 4
        cards = [
            (x.id, x.precision, x.cache_tokens, x.speculate) for x in server.client.models.list()
        ]
        assert cards == [("plain", "int8", 96, "lookup"), ("own", "fp32", 96, "lookup")]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            "# precison\n\nprecison = 'int8'",
            ":3: There is no key 'precison'. The nearest is precision.",
        ),
        (
            "threads = 1\n[models.a]\nthreads = 2\n[models.b]\nthreads = 'x'",
            ":5: threads: 'x' is not",
        ),
        (
            "[models.a]\nhttp-port = 1",
            ":2: There is no key 'http-port'. It is for the whole server",
        ),
        ("[models.a]\ntemperature = 0", "It goes in a model's table [models.NAME.sampling]"),
        ("[models.a.sampling]\ntop_k = 1\ntemperature = -1", ":3: temperature"),
        (
            "[models.'org/a']\nsampling = {top-pp = 1}",
            ":2: There is no key 'top-pp'. The nearest is top-p",
        ),
        ("\nmemory-budget = 'lots'", ":2: memory_budget: 'lots' is no size"),
        ("threads = 1\nThreads = 2", "Threads is given twice"),
        ("models = 3", ":1: models must be a list of names"),
        ("precision = int8", "It isn't TOML: Invalid value (at line 1"),
    ],
)
def test_a_fault_gets_its_line(text, message, tmp_path):
    (file := tmp_path / "inferry.toml").write_text(text)
    result = CliRunner().invoke(app, ["serve", "--config", str(file)])
    assert result.exit_code == 2
    assert message in result.output
