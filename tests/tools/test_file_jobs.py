"""`inferry run --input`."""

import csv
import io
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
from click.testing import CliRunner
from hypothesis import given
from hypothesis import strategies as st
from support import INFERRY, wait_until

import inferry
from inferry.cli import app
from inferry.core import limits
from inferry.core.errors import InvalidRequestError
from inferry.tools.files.job import answered
from inferry.tools.files.row import FileLayout, Quoting, Row
from inferry.tools.files.rows import Rows
from inferry.tools.files.tasks import RowTask
from inferry.tools.files.writing import writer_for

TEXTS = ["the ferry, late; again", 'a "boat"\nof 渡船', "café"]
CLEAN = 'id,review\n1,"the ferry, late; again"\n2,"a ""boat""\nof 渡船"\n3,café\n'
SEMICOLONS = 'id;review\n1;"the ferry, late; again"\n2;"a ""boat""\nof 渡船"\n3;café\n'


def read(content, name="in.csv", column="review", **layout):
    content = content.encode() if isinstance(content, str) else content
    return list(
        Rows(io.BufferedReader(io.BytesIO(content)), name, FileLayout(None, column, **layout))
    )


@pytest.mark.parametrize(
    "saved",
    [
        *(CLEAN.encode(each) for each in ("utf-8", "utf-8-sig", "utf-16", "utf-16-be")),
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace("id,review", " ID , Review "),
        CLEAN.replace("\n3", "\n,\n\nid,review\n3") + ",\n\x1a",
        f"Review\nExported on Monday, by hand\n\n{CLEAN}",
        SEMICOLONS,
        f"sep=;\n{SEMICOLONS}",
        f"Reviews, all;\n;\n{SEMICOLONS}",
        'Review\nthe ferry, late; again\n"a ""boat""\nof 渡船"\ncafé',
    ],
)
def test_a_table_is_read_however_it_was_saved(saved):
    assert [(row.text, row.fault) for row in read(saved)] == [(text, "") for text in TEXTS]


CELLS = st.text('ab ,;\t|"\n=船', min_size=1).map(str.strip).filter(bool)


@given(st.lists(st.tuples(CELLS, CELLS), max_size=60), st.sampled_from(",;\t|"))
def test_what_pythons_csv_writes_is_read_back(rows, delimiter):
    saved, quoting = io.StringIO(), Quoting.csv if delimiter == "\t" else None
    csv.writer(saved, delimiter=delimiter).writerows([("id", "review"), *rows])
    assert [tuple(row.fields.values()) for row in read(saved.getvalue(), quoting=quoting)] == rows


@given(st.binary(), st.sampled_from(["in.csv", "in.jsonl", "in.txt"]))
def test_any_bytes_give_rows_that_can_be_written_or_a_message(content, name):
    try:
        rows = read(b"text\n" + content, name, None)
    except InvalidRequestError:
        return
    lines = [writer_for(None, [], []).line(1, row, {}) for row in rows]
    assert [json.loads(line)["input"] for line in lines] == [row.fields for row in rows]


def test_a_value_is_not_taken_for_the_header():
    with pytest.raises(InvalidRequestError, match="It has 'kind', 'body'"):
        read("kind,body\nimage,a\ntext,b\nimage,c\n", column=None)
    assert [row.text for row in read("text\na\ntext\n", column=None)] == ["a", "text"]


def test_a_bad_row_spoils_no_other():
    long = b"x" * (limits.ROW_CHARACTERS + 5)
    table = b'id,review\n1,"open\n2,b\n3,too,many\n4,caf\xe9\n5,%b\n6,"c"\n' % long
    lines = b'{"Review": "b"}\n{"review": \n{"review": 5}\n{"other": "x"}\n[1]\n"c"'
    for rows, expected in (
        (read(table), ["quotation mark", "b", "3 cells", "isn't UTF-8", "limit", "c"]),
        (read(lines, "in.jsonl"), ["b", "isn't JSON", "no string", "no column", "object", "c"]),
    ):
        for row, words in zip(rows, expected, strict=True):
            assert words in row.fault if len(words) > 1 else (row.text, row.fault) == (words, "")


@pytest.mark.parametrize(
    ("content", "name", "message"),
    [
        ("Title\nid;body\n1;a", "in.csv", "Line 2 has no column 'review'. It has 'id', 'body'"),
        ("Review,REVIEW\na,b", "in.csv", "2 columns named"),
        ('{\n"rows": [{"review": "a"}]}', "in.json", "one JSON object"),
        ('[{"review": "a"}, {"rev', "in.json", "not a JSON list"),
        ("id,body\n" + '1,"a, b\nc"\n' * 30, "in.csv", "Line 1 has no column 'review'"),
        (b"PK\3\4", "in.xlsx", "workbook"),
    ],
)
def test_a_file_that_cannot_be_read_is_told_why(content, name, message):
    with pytest.raises(InvalidRequestError, match=message):
        read(content, name)


@pytest.mark.parametrize(
    ("content", "name"),
    [
        ('id\treview\n1\ta\n2\t"b\n3\tc\n4\td"\n5\te\n', "in.tsv"),
        ('id,review\n1,a\n2,"b\n3,c\n4,d"\n5,e\n', "in.csv"),
        ('review\na\n"b\nc\nd"\ne\n', "in.tsv"),
    ],
)
def test_lines_that_may_be_one_row_or_several_are_settled_by_a_flag(content, name):
    with pytest.raises(InvalidRequestError, match=r"line 3 and closes on line 5.*--quoting none"):
        read(content, name)
    texts = [row.text for row in read(content, name, quoting=Quoting.none)]
    assert texts == ["a", '"b', "c", 'd"', "e"]
    assert len(read(content, name, quoting=Quoting.csv)) == 3


@pytest.mark.parametrize("delimiter", "\t;")
def test_a_cell_may_begin_with_a_quotation(delimiter):
    said = '"Never again," she said.'
    rows = read(f"id{delimiter}review\n1{delimiter}{said}\n2{delimiter}b\n")
    assert [(row.text, row.fault) for row in rows] == [(said, ""), ("b", "")]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
@pytest.mark.parametrize(("indent", "lines"), [(None, [1, 1, 1]), (2, [2, 5, 8])])
def test_a_json_list_gives_a_row_for_each_element(indent, lines, encoding):
    saved = json.dumps([{"review": text} for text in TEXTS], indent=indent, ensure_ascii=False)
    rows = read(saved.encode(encoding), "rows.json")
    assert [(row.line, row.text) for row in rows] == list(zip(lines, TEXTS, strict=True))


@pytest.mark.parametrize("encoding", ["gb18030", "utf-16-le"])
def test_another_encoding_is_read_once_it_is_named(encoding):
    saved = CLEAN.replace("id,", "号,").encode(encoding)
    assert [row.text for row in read(saved, encoding=encoding)] == TEXTS
    with pytest.raises(InvalidRequestError, match="--encoding"):
        read(saved)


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


@given(st.text('=+-@ \t\r\n;,"a(', min_size=1))
def test_no_text_becomes_a_formula(tmp_path_factory, text):
    writer = writer_for(tmp_path_factory.getbasetemp() / "out.csv", [text, "b"], ["output"])
    saved = writer.opening() + writer.line(
        1, Row(1, {text: text, "b": "-1.5"}, ""), {"output": text}
    )
    for delimiter in ",;\t":
        table = list(csv.reader(io.StringIO(saved.decode("utf-8-sig"), ""), delimiter=delimiter))
        cells = [cell.strip() for row in table for cell in row if cell != "-1.5"]
        assert not any(cell.startswith(tuple("=+-@")) for cell in cells)


def test_only_so_many_rows_are_read_ahead():
    async def answer(texts):
        return [{"output": text} for text in texts]

    numbers = count()
    answers = answered((Row(n, {}, str(n)) for n in numbers), RowTask(("output",), answer, 64))
    assert [each["output"] for _, each in islice(answers, 999)] == list(map(str, range(999)))
    time.sleep(0.1)
    assert next(numbers) <= 999 + limits.ROWS_IN_FLIGHT + 1


@given(st.lists(st.sampled_from(["a", "b", "bad", ""]), max_size=200), st.integers(1, 64))
def test_rows_that_go_in_one_call_keep_their_own_answers_and_errors(texts, most):
    async def answer(given):
        assert len(given) <= most
        if "bad" in given:
            raise InvalidRequestError("No.")
        return [{"output": text} for text in given]

    def rows():
        yield from (Row(line, {}, text) for line, text in enumerate(texts))
        raise OSError("the drive has gone")

    answers = answered(rows(), RowTask(("output",), answer, most))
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

    async def answer(texts):
        sizes.append(len(texts))
        return [{}] * len(texts)

    assert len([*answered(iter([Row(1, {}, "a")] * 5000), RowTask((), answer, 64))]) == 5000
    assert max(sizes) == 64


def run(*arguments):
    """In this process, which saves a second each time."""
    result = CliRunner().invoke(app, ["run", *map(str, arguments)], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return [json.loads(line) for line in result.stdout.split("\n") if line]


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


@pytest.mark.parametrize("ending", [signal.SIGKILL, signal.SIGINT])
def test_a_run_resumes_and_gives_what_an_unbroken_one_does(tmp_path, llama, ending):
    lines = [f"Ferry {number}\n" for number in range(300)]
    source, whole, target = (tmp_path / name for name in ("in.txt", "whole.csv", "out.csv"))
    ledger, flags = tmp_path / "out.csv.resume", [llama, "--max-tokens", "5", "--seed", "1"]
    source.write_text("".join(lines))
    run(*flags, "--input", source, "--output", whole)

    screen, terminal = pty.openpty()
    command = [*INFERRY, "run", *flags, "--output", target]
    pipes = {"stdin": subprocess.PIPE, "stderr": terminal, "env": {**os.environ, "TERM": "xterm"}}
    with subprocess.Popen(command, text=True, **pipes) as process:
        unsent = iter(lines[:-1])
        print(next(unsent), file=process.stdin, flush=True)
        wait_until(ledger.exists)
        while not json.loads(ledger.read_text())["rows"]:
            print(next(unsent), file=process.stdin, flush=True)
            time.sleep(0.05)
        with pytest.raises(InvalidRequestError, match="Another run"):
            run(*flags, "--input", source, "--output", target)
        process.send_signal(ending)
        process.wait(30)
    assert b" rows" in os.read(screen, 9999)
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
