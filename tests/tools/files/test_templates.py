"""A template over a row's cells."""

import csv
import json

import click
import pytest
from click.testing import CliRunner
from file_jobs import rows_in, run
from hypothesis import given
from hypothesis import strategies as st

from inferry.cli import app
from inferry.core.errors import InvalidRequestError
from inferry.engine.checkpoint import FolderCheckpoint
from inferry.tasks.tokenizer_files import read_tokenizer
from inferry.tools.files.template import Template, with_plain_cells

TICKETS = "Tickets\n\nID;Subject ;Body_text\n1;{body text};a {0} }{\n2;Late;\n3;;\n"


@given(st.lists(st.sampled_from(["{a}", "{b}", "{{", "}}", "x"])), st.text("{}ab"), st.text())
def test_a_template_is_filled_as_pythons_format_fills_it(parts, a, b):
    source, cells = "".join(parts), {"a": a, "b": b}
    text, spans = Template(source).fill(cells)
    assert text == source.format(**cells)
    assert [text[start:end] for start, end in spans] == [cells[x[1]] for x in parts if len(x) == 3]


def test_a_name_is_never_an_attribute_or_a_format():
    cells = {"a.__class__": "x", "price: EUR": "1"}
    assert Template("{a.__class__} { price: EUR }").fill(cells)[0] == "x 1"


def test_cells_are_found_by_name_and_stay_text(tmp_path):
    (file := tmp_path / "in.csv").write_text(TICKETS)
    rows = rows_in(file, template="{subject}: {body text} {{}}")
    assert [row.text for row in rows] == ["{body text}: a {0} }{ {}", "Late:  {}", ""]


def test_values_of_json_are_written_as_json(tmp_path):
    lines = [{"a": 7, "b": ["x", True]}, {"A": None, "b": "é"}, {"a": 1}]
    (file := tmp_path / "in.jsonl").write_text("\n".join(map(json.dumps, lines)))
    typed, null, lacking = rows_in(file, template="{a}|{b}")
    assert (typed.text, null.text) == ('7|["x",true]', "|é")
    assert lacking.fault.startswith("has no column 'b'. It has 'a'")


def test_a_line_is_called_text(tmp_path):
    (file := tmp_path / "in.txt").write_text("text\n\na, b\n")
    assert [row.text for row in rows_in(file, template="<{text}>")] == ["<text>", "<a, b>"]


def test_a_cell_that_is_used_many_times_counts_many_times(tmp_path):
    (file := tmp_path / "in.txt").write_text("a" * 30_000)
    [row] = rows_in(file, template="{text}" * 100)
    assert "over the limit" in row.fault


@pytest.fixture(scope="module")
def tokenizer(llama):
    return read_tokenizer(FolderCheckpoint(llama))


PIECES = st.lists(st.sampled_from(["<end>", "<", "en", "end", "d>", ">"])).map("".join)


@given(PIECES, PIECES)
def test_only_the_template_can_spell_a_special_token(tokenizer, a, b):
    filled, cells = Template("<{a}{b}><end>").fill({"a": a, "b": b})
    text = with_plain_cells(filled, cells, tokenizer)
    tokens = tokenizer.encode(text, add_specials=False)
    assert [i for i, token in enumerate(tokens) if tokenizer.is_special(token)] == [len(tokens) - 1]
    assert text.replace("\u200b", "") == filled


def test_a_run_asks_what_the_template_and_the_system_prompt_say(tmp_path, llama, generator):
    source, target = tmp_path / "in.jsonl", tmp_path / "out.csv"
    source.write_text('{"id": 7, "a": "ferry", "b": "late"}\n{"id": 8, "a": "<end>", "b": "x"}')
    flags = ["--system", "Be brief.", "--max-tokens", 9, "--seed", 1, "--precision", "fp32"]
    run(llama, "{a}: {b}", "--input", source, "--output", target, *flags)
    rows = csv.DictReader(target.open(encoding="utf-8-sig", newline=""))
    answers = run(llama, "{a}: {b}", "--input", source, *flags)
    assert [(row["id"], row["b"]) for row in rows] == [("7", "late"), ("8", "x")]
    for answer, prompt in zip(answers, ["ferry: late", "<\u200bend>: x"], strict=True):
        chat = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": prompt}]
        assert answer["output"] == generator.chat(chat, max_tokens=9, seed=1).text


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("{subject} {bdy}", "Line 3 has no column 'bdy'. It has 'ID', 'Subject', 'Body_text'"),
        ('{subject} as {"a": 1}', "write {{ or }}"),
        ("{subject", "'{' at character 1"),
        ("a {}", "'{}' at character 3"),
    ],
)
def test_a_wrong_template_is_refused_before_the_model_loads(tmp_path, template, message):
    (source := tmp_path / "in.csv").write_text(TICKETS)
    with pytest.raises(InvalidRequestError, match=message):
        run("no-such-model", template, "--input", source)


@pytest.mark.parametrize(
    ("flags", "message"), [(["Hi"], "name a column"), (["{a}", "--column", "a"], "leave out")]
)
def test_a_prompt_beside_a_file_must_be_its_only_template(flags, message):
    result = CliRunner().invoke(app, ["run", "model", *flags, "--input", "in.csv"])
    assert result.exit_code == click.UsageError.exit_code
    assert message in result.output
