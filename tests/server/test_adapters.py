"""Adapters that share a served model."""

import subprocess
from concurrent.futures import ThreadPoolExecutor

import ollama
import pytest
import tiny
import torch
from support import INFERRY, serving, wait_until

IDS, PROMPT = tiny.token_ids(40), tiny.PROSE[:60]


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return tmp_path_factory.mktemp("adapters")


@pytest.fixture(scope="module")
def expected(llama, root):
    models = {"tiny": tiny.model()}
    for name in ("sql", "poems"):
        models[name] = tiny.save_adapter(
            tiny.model(), llama, root / name, target_modules="all-linear"
        )
    options = {"max_new_tokens": 8, "min_new_tokens": 8, "do_sample": False}
    answers = {k: x.generate(torch.tensor([IDS]), **options)[0, 40:] for k, x in models.items()}
    return {name: tiny.tokenizer().decode(ids) for name, ids in answers.items()}


def complete(server, name):
    options = {"max_tokens": 8, "temperature": 0, "extra_body": {"min_tokens": 8}}
    answer = server.client.completions.create(model=name, prompt=IDS, **options)
    assert answer.model == name
    return answer.choices[0].text


def states(server):
    return {each.id: each.state for each in server.client.models.list()}


def test_each_name_gets_pefts_answer_in_every_api(llama, root, expected):
    assert len(set(expected.values())) == 3
    flags = [f"--lora={name}={root / name}" for name in ("sql", "poems")]
    with serving(llama, *flags, "--precision", "fp32") as server, ThreadPoolExecutor(9) as pool:
        answers = pool.map(lambda name: complete(server, name), [*expected] * 3)
        assert list(answers) == [*expected.values()] * 3
        cards = server.http.get("/v1/models").json()["data"]
        assert {x["id"]: x.get("parent") for x in cards} == {
            "tiny": None,
            "sql": "tiny",
            "poems": "tiny",
        }
        assert server.metric("inferry_generated_tokens_total") == 9 * 8
        assert server.metric("inferry_requests_total", model="sql") == 3

        body = {"text_input": PROMPT, "parameters": {"max_tokens": 8, "temperature": 0}}
        client, options = ollama.Client(server.url), {"num_predict": 8, "temperature": 0}
        texts = [client.generate(x, PROMPT, raw=True, options=options).response for x in expected]
        tritons = [server.http.post(f"/v2/models/{x}/generate", json=body) for x in expected]
        assert [each.json()["text_output"] for each in tritons] == texts
        assert len(set(texts)) == 3
        assert server.http.post("/v1/completions", json={"prompt": "A"}).json()["model"] == "tiny"
        assert server.http.get("/console/state").is_success


def test_an_adapter_loads_its_base_on_demand_and_leaves_with_it(llama, root, expected):
    (config := root / "inferry.toml").write_text(
        f'precision = "fp32"\n[models.tiny]\nsource = "{llama}"\nlora = ["sql=./sql"]\n'
        f'[models.other]\nsource = "{llama}"'
    )
    with serving("--config", config, "--on-demand", "--max-loaded-models", 1) as server:
        assert set(states(server).values()) == {"unloaded"}
        for _ in range(2):
            assert complete(server, "sql") == expected["sql"]
            assert states(server) == {"tiny": "ready", "sql": "ready", "other": "unloaded"}
            assert complete(server, "other") == expected["tiny"]
            wait_until(lambda: states(server)["sql"] == "unloaded")


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("--lora {root}/sql", "Write NAME=PATH"),
        ("--lora tiny={root}/sql", "Two models are named 'tiny'"),
        ("--lora a={llama} --on-demand", "is no PEFT adapter"),
        ("b={llama} --lora a={root}/sql", "needs one model"),
    ],
)
def test_a_wrong_flag_is_explained(arguments, cause, llama, root, expected):
    words = arguments.format(root=root, llama=llama).split()
    command = [*INFERRY, "serve", llama, *words, "--http-port", "0"]
    ended = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert (ended.returncode > 0, cause in ended.stderr) == (True, True)
