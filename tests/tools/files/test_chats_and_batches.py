"""Rows that hold `messages`, and OpenAI's batch format."""

import json
from typing import get_args, get_type_hints

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import tiny
from file_jobs import run
from openai.types import BatchCreateParams, BatchError, Completion, CreateEmbeddingResponse
from openai.types.chat import ChatCompletion
from openai.types.responses import Response

import inferry
from inferry.core.errors import InvalidRequestError

CHAT = [
    {"role": "user", "content": "A ferry?"},
    {"role": "assistant", "content": "A boat."},
    {"role": "user", "content": "And?"},
]
SYSTEM = {"role": "system", "content": "Be brief."}


def saved(file, rows):
    file.write_text("\n".join(x if isinstance(x, str) else json.dumps(x) for x in rows))
    return file


def request(custom_id, url, **body):
    assert url in get_args(get_type_hints(BatchCreateParams)["endpoint"])
    return {"custom_id": custom_id, "method": "POST", "url": url, "body": {"model": "gpt", **body}}


@pytest.mark.parametrize("name", ["in.jsonl", "in.parquet"])
def test_a_row_of_messages_is_a_chat(tmp_path, llama, generator, name):
    rows = [{"messages": CHAT}, {"messages": [{"role": "human", "content": "a"}]}, {"messages": []}]
    saved(tmp_path / "in.jsonl", rows)
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "in.parquet")
    flags = ["--max-tokens", 9, "--seed", 1, "--precision", "fp32", "--system", SYSTEM["content"]]
    good, wrong, empty = run(llama, "--input", tmp_path / name, *flags)
    assert good["output"] == generator.chat([SYSTEM, *CHAT], max_tokens=9, seed=1).text
    assert "messages[0].role" in wrong["error"]
    assert empty["error"].endswith(" 3: messages is empty.")


def test_a_chat_may_have_tools(tmp_path, endless):
    tool = {"type": "function", "function": {"name": "sail"}}
    chat = {"messages": CHAT, "tools": [tool], "tool_choice": "required"}
    source = saved(tmp_path / "in.jsonl", [{"id": 7, **chat}])
    run(endless, "--input", source, "--seed", 1, "--output", tmp_path / "out.parquet")
    [row] = pq.read_table(tmp_path / "out.parquet").to_pylist()
    assert (row["id"], json.loads(row["messages"])) == (7, CHAT)
    call = json.loads(row["tool_calls"])[0]["function"]
    assert (call["name"], json.loads(call["arguments"])) == ("sail", {})


def test_a_text_comes_before_messages_as_it_did(tmp_path, llama):
    source = saved(tmp_path / "in.jsonl", [{"prompt": "A bird", "messages": CHAT}])
    flags = [llama, "--input", source, "--max-tokens", 9, "--seed", 1]
    assert run(*flags) == run(*flags, "--column", "prompt") != run(*flags, "--column", "messages")


def test_a_batch_is_answered_in_openais_shapes(tmp_path, llama, generator):
    options = {"max_tokens": 5, "seed": 1}
    source = saved(
        tmp_path / "batch.jsonl",
        [
            '{"custom_id": "cut',
            request("chat", "/v1/chat/completions", messages=CHAT, **options),
            request("text", "/v1/completions", prompt="A ferry", **options),
            request("response", "/v1/responses", input="A ferry", max_output_tokens=16),
            request("refused", "/v1/chat/completions", messages=CHAT, temperature=-1),
            request("stream", "/v1/chat/completions", messages=CHAT, stream=True),
            request("other", "/v1/moderations", input="a"),
            {**request("get", "/v1/completions"), "method": "GET"},
            request(None, "/v1/completions"),
        ],
    )
    lines = run(llama, "--input", source, "--precision", "fp32")
    assert {tuple(line) for line in lines} == {("id", "custom_id", "response", "error")}
    assert len({line["id"] for line in lines}) == len(lines)
    assert [line["custom_id"] for line in lines[1:5]] == ["chat", "text", "response", "refused"]
    assert [line["response"]["status_code"] for line in lines[1:5]] == [200, 200, 200, 400]
    assert not any(line["error"] for line in lines[1:5])
    chat, text, response, refused = (line["response"]["body"] for line in lines[1:5])
    [choice] = ChatCompletion.model_validate(chat).choices
    assert choice.message.content == generator.chat(CHAT, **options).text
    [choice] = Completion.model_validate(text).choices
    assert choice.text == generator.generate("A ferry", **options).text
    assert Response.model_validate(response).model == str(llama)
    assert refused["error"]["param"] == "temperature"
    causes = {1: "isn't JSON", 6: "stream", 7: "is none of", 8: "POST", 9: "custom_id"}
    for number, cause in causes.items():
        error = BatchError.model_validate(lines[number - 1]["error"])
        assert (error.line, lines[number - 1]["response"]) == (number, None)
        assert cause in error.message


def test_an_embedder_takes_a_batch_but_no_chat(tmp_path):
    model = tiny.save(tiny.model("bert", ""), tmp_path / "embed")
    texts = [f"the ferry {'a ' * number}" for number in range(40)] * 8
    batch = [request(str(i), "/v1/embeddings", input=text) for i, text in enumerate(texts)]
    lines = run(model, "--input", saved(tmp_path / "batch.jsonl", batch))
    bodies = [CreateEmbeddingResponse.model_validate(line["response"]["body"]) for line in lines]
    vectors = np.float32([body.data[0].embedding for body in bodies])
    assert np.array_equal(vectors, inferry.Embedder(model).embed(texts))
    _, chat = run(model, "--input", saved(tmp_path / "in.jsonl", ['"a"', {"messages": CHAT}]))
    assert "holds a chat" in chat["error"]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--system", "a"], "--system is of no use in a batch"),
        (["--output", "a.csv"], "JSON Lines"),
    ],
)
def test_flags_that_a_batch_cannot_follow_are_refused(tmp_path, flags, message):
    source = saved(tmp_path / "batch.jsonl", [request("a", "/v1/completions", prompt="a")])
    with pytest.raises(InvalidRequestError, match=message):
        run("no-such-model", "--input", source, *flags)
