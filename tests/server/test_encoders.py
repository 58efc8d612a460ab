"""One server with every kind of model, called by the clients that people have."""

import shlex
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import cohere
import httpx
import huggingface_hub
import numpy as np
import pytest
import tiny
from starlette.testclient import TestClient
from support import serving

import inferry
from inferry.core.model import Model
from inferry.engine.loading import Settings
from inferry.protocols.openai.routes import example
from inferry.tasks.loading import load_task

TEXTS = ["The ferry.", "渡船很好", "the ferry " * 9]
LONG = "a " * 300


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    head = "ForSequenceClassification"
    models = {
        "embed": tiny.model("bert", ""),
        "rerank": tiny.model("bert", head, num_labels=1),
        "classify": tiny.model("distilbert", head),
        "nli": tiny.model("bert", head, id2label={0: "contradiction", 1: "entailment"}),
        "tag": tiny.model("bert", "ForTokenClassification", id2label={0: "O", 1: "B-X", 2: "I-X"}),
        "bart": tiny.model("bart", "ForSeq2SeqLM"),
    }
    root = tmp_path_factory.mktemp("encoders")
    saved = {name: tiny.save(model, root / name) for name, model in models.items()}
    tiny.edit_json(
        saved["bart"] / "generation_config.json", num_beams=3, max_length=25, min_length=20
    )
    return {**saved, "utc": Path(__file__).parents[1] / "data/utc"}


@pytest.fixture(scope="module")
def server(folders):
    with serving(*folders.values()) as served:
        yield served


def post(server, route, **body):
    response = server.http.post(route, json=body)
    assert response.status_code == 200, response.text
    return response.json()


def labels_in(answer):
    return [[(each["label"], each["score"]) for each in row["labels"]] for row in answer["data"]]


def test_embeddings_with_the_openai_client(server, folders):
    expected = inferry.Embedder(folders["embed"]).embed(TEXTS)
    ids = tiny.word_pieces()(TEXTS).input_ids
    create = server.client.embeddings.create
    for answer in (  # left to itself, the client asks for base64
        create(model="embed", input=TEXTS),
        create(model="embed", input=ids, encoding_format="float", user="me"),
    ):
        np.testing.assert_array_equal(
            np.float32([each.embedding for each in answer.data]), expected
        )
        assert [each.index for each in answer.data] == [0, 1, 2]
        assert answer.usage.total_tokens == sum(map(len, ids))
    assert create(model="embed", input=ids[0], dimensions=5).data[0].embedding == [*expected[0, :5]]

    answer = post(server, "/v1/embeddings", model="embed", input=["a", LONG] * 50, truncate=True)
    assert [each["truncated"] for each in answer["data"]] == [False, True] * 50


def test_more_texts_at_once_than_max_queue(server):
    def embed(_):
        return post(server, "/v1/embeddings", model="embed", input=["a"] * 300)["data"]

    before = server.metric("inferry_items_completed_total", model="embed")
    with ThreadPoolExecutor(8) as pool:
        first, *others = pool.map(embed, range(8))
    assert all(each == first for each in others)
    assert server.metric("inferry_items_completed_total", model="embed") - before == 2400


def test_reranking_with_the_cohere_clients(server, folders):
    expected = inferry.Reranker(folders["rerank"]).rank("ferry", TEXTS, top_n=2)
    call = {"model": "rerank", "query": "ferry", "top_n": 2}
    with httpx.Client(trust_env=False) as http:
        old, new = (
            kind("-", base_url=server.url, httpx_client=http)
            for kind in (cohere.Client, cohere.ClientV2)
        )
        documents = [{"text": text} for text in TEXTS]
        echoed = old.rerank(**call, documents=documents, return_documents=True)
        for answer in (echoed, new.rerank(**call, documents=TEXTS)):
            assert [(each.index, each.relevance_score) for each in answer.results] == expected
    assert [each.document.text for each in echoed.results] == [TEXTS[i] for i, _ in expected]
    jina = post(server, "/v1/rerank", **call, documents=[LONG], truncation=True)
    assert (jina["results"][0]["truncated"], jina["usage"]["total_tokens"]) == (True, 256)


@pytest.mark.parametrize("name", ["classify", "nli", "rerank"])
def test_classifying(server, folders, name):
    texts = [*TEXTS, ("a", "b")]
    answer = post(server, "/v1/classify", model=name, input=texts)
    assert labels_in(answer) == inferry.Classifier(folders[name]).classify(texts)


@pytest.mark.parametrize("name", ["nli", "utc"])
def test_zero_shot(server, folders, name):
    texts, labels = [("明天会下雨吗", "the cat")], ["好评", "差评", "other"]
    options = {"multi_label": False, "threshold": 0.3}
    body = {"model": name, "input": texts, "labels": labels, "priority": -1}
    answer = post(server, "/v1/zero-shot", **body, **options)
    assert labels_in(answer) == inferry.ZeroShot(folders[name]).classify(texts, labels, **options)
    answer = post(server, "/v1/zero-shot", model=name, input=LONG, labels=labels, max_length=40)
    assert (len(answer["data"][0]["labels"]), answer["data"][0]["truncated"]) == (3, True)


def test_an_encoder_decoder_completes_as_its_checkpoint_says(server, folders):
    expected = inferry.Generator(folders["bart"]).generate("The ferry")
    create = server.client.completions.create
    answer = create(model="bart", prompt="The ferry")
    assert answer.choices[0].text == expected.text
    assert answer.usage.completion_tokens >= 20
    chunks = create(model="bart", prompt="The ferry", stream=True)
    assert "".join(chunk.choices[0].text for chunk in chunks) == expected.text


@pytest.mark.parametrize(
    ("route", "body", "message"),
    [
        ("embeddings", {"model": "embed"}, "input is required"),
        ("embeddings", {"model": "embed", "input": []}, "input is empty"),
        ("embeddings", {"model": "embed", "input": ["a", ""]}, "input[1] is empty"),
        ("embeddings", {"model": "embed", "input": {"a": 1}}, "input must be text"),
        ("embeddings", {"model": "embed", "input": [2, True, 3]}, "input[1] must be an integer"),
        ("embeddings", {"model": "embed", "input": ["a", LONG]}, "input[1] has 302 tokens"),
        ("embeddings", {"model": "embed", "input": ["a"] * 16385}, "limit is 16384"),
        ("embeddings", {"model": "embed", "input": "a", "dimensions": 73}, "from 1 to 72"),
        ("embeddings", {"model": "embed", "input": "a", "encoding_format": "int8"}, "base64"),
        ("embeddings", {"model": "embed", "input": "a", "": 1}, "not a supported parameter"),
        ("embeddings", {"model": "bart", "input": "a"}, "'bart' can't embed text"),
        ("completions", {"model": "embed", "prompt": "a"}, "can't generate text"),
        (
            "completions",
            {"model": "bart", "prompt": "a", "echo": True, "logprobs": 1, "num_beams": 1},
            "its prompt",
        ),
        ("rerank", {"model": "nli", "query": "a", "documents": ["a"]}, "can't rerank"),
        ("rerank", {"model": "rerank", "query": "a", "documents": [{"url": "a"}]}, "documents[0]"),
        ("zero-shot", {"model": "classify", "input": "a", "labels": ["a"]}, "can't classify by"),
        ("zero-shot", {"model": "nli", "input": ["a"] * 200, "labels": ["a"] * 99}, "19800 pairs"),
        ("classify", {"model": "utc", "input": "a"}, "can't classify text"),
    ],
)
def test_a_bad_request_is_named(server, route, body, message):
    response = server.http.post(f"/v1/{route}", json=body)
    assert response.status_code == 400
    assert message in response.json()["error"]["message"]


def test_tags(server, folders):
    answer = post(server, "/v1/tag", input=[*TEXTS, LONG])
    expected = inferry.Tagger(folders["tag"]).tag([*TEXTS, LONG])
    assert [[inferry.Span(**x) for x in row["spans"]] for row in answer["data"]] == expected
    assert all(expected[:1])


def test_each_models_example_works(server, folders):
    curl = next(line for line in server.banner.splitlines() if "/v1/embeddings" in line)
    assert b'"embedding":[' in subprocess.run(shlex.split(curl), capture_output=True).stdout
    routes = []
    for name, folder in folders.items():
        route, body = example(Model(name, task := load_task(str(folder), Settings())))
        task.close()
        routes.append(route.removeprefix("/v1/"))
        post(server, route, **body)
    assert routes == [
        "embeddings",
        "rerank",
        "classify",
        "zero-shot",
        "tag",
        "chat/completions",
        "zero-shot",
    ]


def test_a_programs_own_models_are_served(folders):
    embedder = inferry.Embedder(folders["embed"])
    with TestClient(inferry.Server({"mine": embedder}).asgi) as client:
        answer = client.post("/v1/embeddings", json={"input": "a"}).json()
    assert answer["data"][0]["embedding"] == embedder.embed("a").tolist()


def test_another_tokenizers_ids_are_refused_unless_they_are_meant(server):
    def embed(given, **options):
        return server.http.post(
            "/v1/embeddings", json={"model": "embed", "input": given, **options}
        )

    ids = tiny.word_pieces()("the ferry").input_ids
    assert embed([ids]).json()["data"] == embed("the ferry").json()["data"]
    for foreign in ([791, 52650], ids[1:-1]):
        assert "check_embedding_ctx_length=False" in embed([foreign]).json()["error"]["message"]
    bare = [embed(each, add_special_tokens=False).json() for each in (ids[1:-1], "the ferry")]
    assert bare[0] == bare[1]
    assert bare[0]["usage"]["total_tokens"] == 2


def test_truncation_is_counted_and_logged(folders, caplog):
    with TestClient(inferry.Server({"m": inferry.Embedder(folders["embed"])}).asgi) as http:
        for _ in range(2):
            http.post("/v1/embeddings", json={"input": [LONG, "a", LONG], "truncate": True})
        assert 'inferry_truncated_inputs_total{model="m"} 4.0' in http.get("/metrics").text
    assert caplog.text.count("2 of 3 inputs were cut") == 1


def test_text_embeddings_inference_with_the_hubs_client(server, folders):
    def client(route):
        return huggingface_hub.InferenceClient(f"{server.url}{route}", token="-")

    plain = inferry.Embedder(folders["embed"]).embed(TEXTS)
    unit = plain / np.linalg.norm(plain, axis=1, keepdims=True)
    for route in ("", "/embed"):
        np.testing.assert_allclose(client(route).feature_extraction(TEXTS), unit, 1e-5)
    np.testing.assert_array_equal(
        client("/embed").feature_extraction(TEXTS[0], normalize=False), plain[:1]
    )
    assert (
        len(client("/embed").feature_extraction(LONG, truncate=True, truncation_direction="right"))
        == 1
    )

    classifier = inferry.Classifier(folders["nli"])
    best = client("/predict?model=nli").text_classification(TEXTS[0])  # it keeps TEI's first
    assert (best.label, best.score) == classifier.classify(TEXTS[0])[0]
    pair = [each._asdict() for each in classifier.classify(("a", "b"))]
    assert post(server, "/predict", model="nli", inputs=["a", "b"]) == pair
    assert post(server, "/predict", model="nli", inputs=[["a"], ["a", "b"]])[1] == pair


def test_rerank_and_info_in_teis_shapes(server, folders):
    expected = inferry.Reranker(folders["rerank"]).rank("ferry", TEXTS)
    answer = post(server, "/rerank", query="ferry", texts=TEXTS, return_text=True)
    assert answer == [{"index": i, "score": score, "text": TEXTS[i]} for i, score in expected]
    [raw, *_] = post(server, "/rerank", query="ferry", texts=TEXTS, raw_scores=True)
    assert 1 / (1 + np.exp(-raw["score"])) == pytest.approx(expected[0].score)
    assert (
        post(server, "/rerank", query="ferry", documents=TEXTS)["results"][0]["index"]
        == raw["index"]
    )
    refusal = server.http.post("/rerank", json={"query": "a", "texts": [LONG]}).json()
    assert (refusal["error_type"], "truncate" in refusal["error"]) == ("Validation", True)
    info = server.http.get("/info?model=embed").json()
    assert (info["model_type"], info["max_input_length"]) == (
        {"embedding": {"pooling": "mean"}},
        256,
    )
    assert "model must be one of" in server.http.get("/info").json()["error"]


def test_limits_on_tokens_in_cohere_and_vllms_names(server):
    def rerank(document, **fields):
        [result] = post(server, "/v2/rerank", query="a", documents=[document], **fields)["results"]
        return result["relevance_score"], result["truncated"]

    score, _ = rerank("the ferry")
    assert rerank(f"the ferry {LONG}", max_tokens_per_doc=2) == (score, True)
    assert rerank(f"the ferry {LONG}", truncate_prompt_tokens=6) == (score, True)
    assert rerank(LONG, max_tokens_per_doc=4096)[1]
    for limit, used in ((5, 5), (-1, 256)):
        answer = post(server, "/v1/embeddings", input=LONG, truncate_prompt_tokens=limit)
        assert answer["usage"]["total_tokens"] == used


def test_a_server_wide_truncate_and_named_prompts(folders, tmp_path):
    named = shutil.copytree(folders["embed"], tmp_path / "named")
    tiny.edit_json(named / "config_sentence_transformers.json", prompts={"query": "the "})
    with serving(named, folders["rerank"], "--truncate") as served:
        assert post(served, "/v1/rerank", query="a", documents=[LONG])["results"][0]["truncated"]
        assert (
            served.http.post("/embed", json={"inputs": LONG, "truncate": False}).status_code == 400
        )
        prompted = post(served, "/embed", inputs="ferry", prompt_name="query")
        assert prompted == post(served, "/embed", inputs="the ferry")
        refusal = served.http.post("/v1/embeddings", json={"input": "a", "prompt_name": "b"})
        assert "the model has query" in refusal.text


def test_tokens_in_each_servers_fields(server):
    expected = tiny.word_pieces()("The ferry.", return_offsets_mapping=True)
    ids = expected.input_ids
    answer = post(server, "/tokenize", model="embed", prompt="The ferry.")
    assert (answer["tokens"], answer["count"], answer["max_model_len"]) == (ids, 5, 256)
    assert post(server, "/tokenize", model="embed", content="The ferry.") == {"tokens": ids[1:-1]}
    [listed] = post(server, "/tokenize", model="embed", inputs="The ferry.")
    assert [(x["id"], (x["start"] or 0, x["stop"] or 0)) for x in listed] == [
        *zip(ids, expected.offset_mapping, strict=True)
    ]

    messages = [{"role": "user", "content": "渡 it"}]
    ids = post(server, "/tokenize", model="bart", messages=messages)["tokens"]
    text = tiny.tokenizer().apply_chat_template(messages, tokenize=False)
    assert post(server, "/detokenize", model="bart", tokens=ids) == {
        "prompt": text,
        "content": text,
    }
    pieces = post(server, "/tokenize", model="bart", content="a渡", with_pieces=True)["tokens"]
    assert [each["piece"] for each in pieces] == ["a", *([byte] for byte in "渡".encode())]
    assert (
        server.http.post("/detokenize", json={"model": "bart", "tokens": [-1]}).status_code == 400
    )
