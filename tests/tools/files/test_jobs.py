"""`inferry run --input`."""

import csv
import json
import os
import pty
import signal
import subprocess
import time
from itertools import count, islice

import numpy as np
import pytest
import tiny
from file_jobs import CLEAN, TEXTS, feed_until_saved, run
from hypothesis import given
from hypothesis import strategies as st
from support import INFERRY

import inferry
from inferry.core import limits
from inferry.core.errors import InvalidRequestError
from inferry.tools.files.job import answered
from inferry.tools.files.row import Row
from inferry.tools.files.tasks import RowTask


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--column", "subject", "--column", "body"], "--column is given 2 times"),
        (["--input", "other.csv"], "--input is given 2 times"),
        (["--encoding", "base64"], "no encoding 'base64'"),
    ],
)
def test_flags_that_cant_be_followed_are_refused(flags, message):
    with pytest.raises(InvalidRequestError, match=message):
        run("model", "--input", "in.csv", *flags)


def test_only_so_many_rows_are_read_ahead():
    async def answer(rows):
        return [{"output": row.text} for row in rows]

    numbers = count()
    answers = answered((Row(n, {}, str(n)) for n in numbers), RowTask({}, answer, 64))
    assert [each["output"] for _, each in islice(answers, 999)] == list(map(str, range(999)))
    time.sleep(0.1)
    assert next(numbers) <= 999 + limits.ROWS_IN_FLIGHT + 1


@given(st.lists(st.sampled_from(["a", "b", "bad", ""]), max_size=200), st.integers(1, 64))
def test_rows_that_go_in_one_call_keep_their_own_answers_and_errors(texts, most):
    async def answer(rows):
        given = [row.text for row in rows]
        assert len(given) <= most
        if "bad" in given:
            raise InvalidRequestError("No.")
        return [{"output": text} for text in given]

    def rows():
        yield from (Row(line, {}, text) for line, text in enumerate(texts))
        raise OSError("the drive has gone")

    answers = answered(rows(), RowTask({}, answer, most))
    for line, text in enumerate(texts):
        error = {"bad": f"Line {line}: No.", "": f"Line {line} has no text."}.get(text)
        assert next(answers) == (
            Row(line, {}, text),
            {"error": error} if error else {"output": text},
        )
    with pytest.raises(OSError, match="has gone"):
        next(answers)


def test_the_rows_at_hand_go_in_one_call():
    sizes = []

    async def answer(rows):
        sizes.append(len(rows))
        return [{}] * len(rows)

    assert len([*answered(iter([Row(1, {}, "a")] * 5000), RowTask({}, answer, 64))]) == 5000
    assert max(sizes) == 64


def test_each_task_answers_as_it_does_in_python(tmp_path, llama, generator):
    head, source = "ForSequenceClassification", tmp_path / "in.csv"
    source.write_text(CLEAN)
    (tmp_path / "labels").write_bytes("boat\r\n\r\nthe, ferry \r\n".encode("utf-16"))
    flags = ["--input", source, "--column", "review"]

    def column(name, *arguments):
        return [row[name] for row in run(*arguments, *flags)]

    outputs = column(
        "output", llama, "--raw", "--seed", 1, "--max-tokens", 9, "--precision", "fp32"
    )
    assert outputs == [generator.generate(each, seed=1, max_tokens=9).text for each in TEXTS]

    embed = tiny.save(tiny.model("bert", ""), tmp_path / "embed")
    assert np.array_equal(column("embedding", embed), inferry.Embedder(embed).embed(TEXTS))
    with pytest.raises(InvalidRequestError, match="--labels is of no use"):
        run(embed, *flags, "--labels", "a")

    rerank = tiny.save(tiny.model("bert", head, num_labels=1), tmp_path / "rerank")
    ranking = sorted(inferry.Reranker(rerank).rank("boat", TEXTS))
    assert column("score", rerank, "--query", "boat") == [each.score for each in ranking]

    classify = tiny.save(tiny.model("distilbert", head), tmp_path / "classify")
    expected = list(map(dict, inferry.Classifier(classify).classify(TEXTS)))
    assert column("scores", classify) == expected
    assert run(classify, TEXTS[0])[0]["scores"] == expected[0]

    nli = tiny.save(tiny.model("bert", head, id2label={0: "no", 1: "entail"}), tmp_path / "nli")
    expected = inferry.ZeroShot(nli).classify(TEXTS, ["a", "b", "boat", "the, ferry"])
    labels = ["--labels", "a, b", "--labels", f"@{tmp_path}/labels"]
    assert column("scores", nli, *labels) == list(map(dict, expected))

    source.write_text(f"label,review\nx,{'a ' * 600}\ny,\n=z,boat\n")
    run(classify, *flags, "--output", tmp_path / "out.csv")
    long, empty, good = csv.DictReader((tmp_path / "out.csv").open(encoding="utf-8-sig"))
    assert long["error"].startswith("Line 2: The text has 602 tokens")
    assert empty["error"] == "Line 3 has no text."
    assert (good["label"], good["label_2"][:5], good["error"]) == ("'=z", "LABEL", "")
    for target, message in ((tmp_path / "out.csv", "--overwrite"), (source, "replace the input")):
        with pytest.raises(InvalidRequestError, match=message):
            run(classify, *flags, "--output", target)


def test_a_taggers_spans_count_from_the_start_of_the_cell(tmp_path):
    tagger = tiny.model("bert", "ForTokenClassification", id2label={0: "B-X", 1: "B-Y"})
    text, target = " \n the ferry", tmp_path / "out.csv"
    (source := tmp_path / "in.jsonl").write_text(json.dumps({"text": text}))
    run(tiny.save(tagger, tmp_path / "tag"), "--input", source, "--output", target)
    [row] = csv.DictReader(target.open(encoding="utf-8-sig"))
    assert row["text"] == text
    assert [text[x["start"] : x["end"]] for x in json.loads(row["spans"])] == ["the", "ferry"]


@pytest.mark.parametrize("ending", [signal.SIGKILL, signal.SIGINT])
def test_a_run_resumes_and_gives_what_an_unbroken_one_does(tmp_path, llama, ending):
    lines = [f"Ferry {number}\n" for number in range(300)]
    source, whole, target = (tmp_path / name for name in ("in.txt", "whole.csv", "out.csv"))
    ledger, flags = tmp_path / "out.csv.resume", [llama, "--max-tokens", "5", "--seed", "1"]
    source.write_text("".join(lines))
    run(*flags, "--input", source, "--output", whole)

    screen, terminal = pty.openpty()
    command = [*INFERRY, "run", *flags, "--output", target, "--overwrite"]
    pipes = {"stdin": subprocess.PIPE, "stderr": terminal, "env": {**os.environ, "TERM": "xterm"}}
    with subprocess.Popen(command, text=True, **pipes) as process:
        feed_until_saved(process, lines, ledger)
        with pytest.raises(InvalidRequestError, match="Another run"):
            run(*flags, "--input", source, "--output", target)
        process.send_signal(ending)
        process.wait(30)
    shown = os.read(screen, 9999)
    assert b" rows" in shown
    assert (b"without --overwrite resumes" in shown) == (ending == signal.SIGINT)
    with target.open("a") as stream:
        stream.write('"half a ro')

    with pytest.raises(InvalidRequestError, match="another top_k: None"):
        run(*flags, "--input", source, "--output", target, "--top-k", 2)
    (tmp_path / "other.txt").write_text("".join(reversed(lines)))
    with pytest.raises(InvalidRequestError, match="aren't those"):
        run(*flags, "--input", tmp_path / "other.txt", "--output", target)
    run(*flags, "--input", source, "--output", target)
    assert target.read_bytes() == whole.read_bytes()
    assert not ledger.exists()


def test_a_run_resumes_from_the_first_version_of_its_record(tmp_path, llama):
    source, target = tmp_path / "in.txt", tmp_path / "out.jsonl"
    source.write_text("a\nb\n")
    target.write_text('{"row":1}\n{"ro')
    job = {"model": str(llama), "precision": "bf16", "max_tokens": 1, "header": ["text"]}
    job |= {"raw": False, "multi_label": False, "truncate": False}
    record = {
        "job": job,
        "rows": 1,
        "failures": 0,
        "digest": "9d7c32a2ff32a96ccee78c01ea1f7ec2",
        "size": 10,
    }
    flags = [llama, "--max-tokens", 1, "--input", source, "--output", target]
    (tmp_path / "out.jsonl.resume").write_text(json.dumps({"version": 2, **record}))
    with pytest.raises(InvalidRequestError, match="needs a later Inferry"):
        run(*flags)
    (tmp_path / "out.jsonl.resume").write_text(json.dumps({"version": 1, **record}))
    run(*flags)
    kept, added = map(json.loads, target.read_text().splitlines())
    assert (kept, added["row"], added["input"]) == ({"row": 1}, 2, {"text": "b"})


@pytest.mark.parametrize("flag", ["--labels", "--query", "--system", "--stop", "--column"])
def test_a_flag_in_another_locales_bytes_is_refused(tmp_path, llama, flag):
    (source := tmp_path / "in.jsonl").write_text('"a"')
    with pytest.raises(InvalidRequestError, match=f"{flag} is not valid Unicode"):
        run(llama, "--input", source, flag, os.fsdecode(b"caf\xe9"))
