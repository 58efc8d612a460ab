"""Parquet, in and out."""

import json
import subprocess
import sys
from datetime import date
from decimal import Decimal

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import tiny
from file_jobs import feed_until_saved, rows_in, run
from support import INFERRY

import inferry
from inferry.core.errors import InvalidRequestError
from inferry.tools.files import parquet_output, rows

NANOSECONDS = pa.timestamp("ns", "UTC")
TABLE = pa.table(
    {
        "id": pa.array([2**64 - 1, None], pa.uint64()),
        "Text": pa.array(["the ferry", None]).dictionary_encode(),
        "at": pa.array([1_001_000_001, None], NANOSECONDS),
        "seen": pa.array([[{"at": 1}], None], pa.list_(pa.struct({"at": NANOSECONDS}))),
        "day": [date(2024, 2, 29), None],
        "price": [Decimal("1.10"), None],
        "weight": [float("nan"), None],
        "blob": [b"\xff", None],
    }
)
READ = """
import json, sys
from inferry.tools.files.parquet_input import ParquetInput
print(json.dumps(list(ParquetInput(open(sys.argv[1], "rb"), "").objects())))
"""


@pytest.fixture(scope="module")
def embedder(tmp_path_factory):
    return tiny.save(tiny.model("bert", ""), tmp_path_factory.mktemp("embed"))


def test_a_value_of_any_type_can_stand_in_a_template(tmp_path):
    pq.write_table(TABLE, file := tmp_path / "in.parquet")
    full, empty = rows_in(file, template="{id}|{text}|{at}|{day}|{price}|{weight}")
    assert full.text.split("|") == [
        *("18446744073709551615", "the ferry", "1970-01-01T00:00:01.001000Z", "2024-02-29"),
        *("1.10", ""),
    ]
    assert full.fields["blob"] == "/w=="
    assert (empty.place, empty.text) == ("Row 2", "")


def test_a_number_reads_as_it_was_written(tmp_path):
    single = pa.float32()
    columns = {
        "a": pa.array([0.1, None], single),
        "b": pa.array([[{"x": 0.7}], None], pa.list_(pa.struct({"x": single}))),
        "c": pa.array([[0.1, 0.2], [0.3, None]], pa.list_(single, 2)),
        "d": pa.array([[("k", 0.1)], None], pa.map_(pa.string(), single)),
        "e": pa.array([Decimal(0), None], pa.decimal128(38, 8)),
        "f": [float("-inf"), None],
    }
    pq.write_table(pa.table(columns), file := tmp_path / "in.parquet")
    assert [row.text for row in rows_in(file, template="{a}|{b}|{c}|{d}|{e}|{f}")] == [
        '0.1|[{"x":0.7}]|[0.1,0.2]|[["k",0.1]]|0.00000000|-inf',
        "||[0.3,null]|||",
    ]


@pytest.mark.filterwarnings("ignore:Period.*deprecated")
@pytest.mark.parametrize("knows_pandas", [True, False])
def test_a_period_reads_as_pandas_shows_it(tmp_path, knows_pandas):
    frequencies = ["Y", "Y-JUN", "Q", "Q-MAR", "M", "2M", "W", "W-WED", "D", "B", "min", "s"]
    days = pd.to_datetime(["2024-08-05 10:20:30", "1961-01-03 00:00:00", None])
    frame = pd.DataFrame({"text": "a"} | {each: days.to_period(each) for each in frequencies})
    frame.to_parquet(file := tmp_path / "in.parquet")
    if knows_pandas:
        found = [row.fields for row in rows_in(file)]
    else:
        found = json.loads(subprocess.check_output([sys.executable, "-c", READ, file]))
    shown = frame.map(lambda cell: None if pd.isna(cell) else str(cell).replace(" ", "T"))
    assert found == shown.astype(object).where(frame.notna(), None).to_dict("records")


@pytest.mark.parametrize("metadata", ['{"freq": "fortnight"}', '{"freq": "W-X"}', "{}", "[1]", "{"])
def test_a_damaged_column_of_periods_is_named(tmp_path, metadata):
    own = {"ARROW:extension:name": "pandas.period", "ARROW:extension:metadata": metadata}
    schema = pa.schema([pa.field("month", pa.int64(), metadata=own)])
    pq.write_table(pa.table({"month": [1]}, schema), file := tmp_path / "in.parquet")
    result = subprocess.run([sys.executable, "-c", READ, file], capture_output=True, text=True)
    assert "InvalidRequestError: The column 'month' of" in result.stderr


def test_a_date_that_python_cant_hold_is_text(tmp_path):
    columns = {
        "day": pa.array([0, 2**31 - 1, 1 - 2**31, 2932897, None], pa.date32()),
        "at": pa.array(
            [0, 2**63 - 1, 1 - 2**63, 2932897 * 86400_000, None], pa.timestamp("ms", "UTC")
        ),
    }
    pq.write_table(pa.table(columns), file := tmp_path / "in.parquet")
    assert [row.text for row in rows_in(file, template="{day}|{at}")] == [
        "1970-01-01|1970-01-01T00:00:00Z",
        "infinity|infinity",
        "-infinity|-infinity",
        "10000-01-01|10000-01-01T00:00:00.000Z",
        "",
    ]


def test_bytes_in_a_prompt_are_text(tmp_path):
    pq.write_table(pa.table({"text": ["café".encode(), b"\xff"]}), file := tmp_path / "in.parquet")
    good, bad = rows_in(file)
    assert (good.text, bad.fault) == ("café", "has bytes under 'text' that aren't UTF-8")


def test_a_tool_doesnt_gain_the_parameters_of_others(tmp_path):
    tools = [
        {"function": {"name": name, "parameters": {"properties": {name: {"type": "string"}}}}}
        for name in "ab"
    ]
    chat = {"messages": [{"role": "user", "content": "Hi"}], "tools": tools}
    pq.write_table(pa.Table.from_pylist([chat]), file := tmp_path / "in.parquet")
    [row] = rows_in(file)
    assert row.request["tools"] == tools


def test_parquets_own_columns_come_out_as_they_went_in(tmp_path, embedder, monkeypatch):
    source, target = tmp_path / "in.parquet", tmp_path / "out.parquet"
    table = pa.concat_tables([TABLE.drop_columns("weight")] * 150)
    pq.write_table(table, source, row_group_size=99)
    monkeypatch.setattr(parquet_output, "_GROUP_BYTES", 9999)
    run(embedder, "--input", source, "--output", target)
    written = pq.read_table(target)
    assert written.select(table.column_names).equals(pq.read_table(source))
    assert written["embedding"].type == pa.list_(pa.float32())
    [vector] = inferry.Embedder(embedder).embed(["the ferry"])
    assert np.array_equal(written["embedding"].to_pylist()[::2], [vector] * 150)
    assert written["error"].to_pylist()[-2:] == [None, "Row 300 has no text."]
    assert pq.read_metadata(target).num_row_groups > 1
    assert sorted(each.name for each in tmp_path.iterdir()) == ["in.parquet", "out.parquet"]
    with pytest.raises(InvalidRequestError, match=r"out\.parquet exists"):
        run(embedder, "--input", source, "--output", target)


def test_each_key_of_json_lines_gets_a_type_that_holds_all_its_values(tmp_path):
    model = tiny.save(tiny.model("distilbert", "ForSequenceClassification"), tmp_path / "model")
    lines = [
        {"text": "a", "id": 1, "size": 1, "mixed": 1, "long": 2**60 + 1, "huge": 2**63},
        {"text": "b", "id": None, "size": 0.5, "mixed": "1", "long": 0.5, "late": True},
    ]
    (source := tmp_path / "in.jsonl").write_text("\n".join(map(json.dumps, lines)))
    run(model, "--input", source, "--output", tmp_path / "out.parquet")
    written = pq.read_table(tmp_path / "out.parquet").to_pydict()
    assert [written[name] for name in ("id", "size", "mixed", "long", "huge", "late")] == [
        *([1, None], [1.0, 0.5], ["1", '"1"'], [str(2**60 + 1), "0.5"], [str(2**63), None]),
        [None, True],
    ]
    assert dict(written["scores"][0]) == dict(inferry.Classifier(model).classify(["a"])[0])


def test_a_file_that_cannot_be_read_is_told_why(tmp_path, monkeypatch):
    pq.write_table(TABLE, file := tmp_path / "in.parquet")
    with pytest.raises(
        InvalidRequestError, match=r"in\.parquet has no column 'body'\. It has 'id'"
    ):
        rows_in(file, "body")
    pq.write_table(pa.table({"text": ["a"], "until": pa.array([2**62], pa.duration("s"))}), file)
    with pytest.raises(InvalidRequestError, match=r"column 'until' of in\.parquet can't be read"):
        rows_in(file)
    pq.write_table(pa.table({"text": [" " * (17 << 20)]}), file, compression="zstd")
    with pytest.raises(InvalidRequestError, match="rows over the limit"):
        rows_in(file)
    file.write_bytes(file.read_bytes()[:-9])
    with pytest.raises(InvalidRequestError, match="can't be read as Parquet"):
        rows_in(file)
    monkeypatch.setattr(rows, "find_spec", lambda _: None)
    with pytest.raises(inferry.LoadError, match=r"inferry\[tables\]"):
        rows_in(file)


def test_a_killed_run_resumes_but_only_as_the_same_job(tmp_path, llama):
    lines = [json.dumps({"n": number}) + "\n" for number in range(400)]
    source, whole, target = (tmp_path / x for x in ("in.jsonl", "whole.parquet", "out.parquet"))
    ledger, schema = tmp_path / "out.parquet.resume", tmp_path / "record.json"
    fields = {"a": {"type": "boolean"}, "b": {"enum": [1, 2]}}

    def job(template="Ferry {n}", system="Hi", fields=fields):
        schema.write_text(json.dumps({"properties": fields, "required": ["a"]}))
        return [llama, template, "--system", system, "--schema", schema, "--seed", "1"]

    source.write_text("".join(lines))
    run(*job(), "--input", source, "--output", whole)
    command = [*INFERRY, "run", *job(), "--output", target]
    with subprocess.Popen(command, stdin=subprocess.PIPE, text=True) as process:
        feed_until_saved(process, lines, ledger)
        process.kill()
    assert not target.exists()
    with (tmp_path / "out.parquet.rows").open("a") as stream:
        stream.write('{"half a ro')

    files = ["--input", source, "--output", target]
    for name, change in (
        ("template", {"template": "Boat {n}"}),
        ("system", {"system": "Ho"}),
        ("schema", {"fields": {**fields, "b": {"enum": [1, 3]}}}),
        ("schema", {"fields": dict(reversed(fields.items()))}),
    ):
        with pytest.raises(InvalidRequestError, match=f"another {name}"):
            run(*job(**change), *files)
    run(*job(), *files)
    assert pq.read_table(target).equals(pq.read_table(whole))
    assert list(tmp_path.glob("out.*")) == [target]
