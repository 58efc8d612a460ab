"""`--schema`."""

import csv
import json
from datetime import date, datetime, timezone

import jsonschema
import pyarrow as pa
import pyarrow.parquet as pq
import pydantic
import pytest
from file_jobs import printed, run

from inferry.core.errors import InvalidRequestError
from inferry.tasks.chat.schemas import enforced
from inferry.tools.files.arrow_types import column_types
from inferry.tools.files.schema import read_schema

FIELDS = {
    "topic": {"enum": ["billing", "=delivery"]},
    "urgent": {"type": "boolean"},
    "stars": {"type": "integer", "minimum": 1, "maximum": 5},
    "tags": {"type": "array", "items": {"enum": ["a", "b"]}, "maxItems": 2},
    "error": {"const": "none"},
}
RECORD = {"type": "object", "properties": FIELDS, "required": [*FIELDS]}


@pytest.fixture
def job(tmp_path, llama):
    (tmp_path / "in.csv").write_text("id,topic\n007,a ferry\n008,\n009,a boat\n")
    (tmp_path / "record.json").write_text(json.dumps(RECORD), "utf-16")
    files = ["--input", tmp_path / "in.csv", "--schema", tmp_path / "record.json"]
    return [llama, "About {topic}", *files, "--seed", 1]


def test_the_fields_are_columns_in_every_format(tmp_path, job):
    first, empty, last = run(*job)
    assert empty["error"] == "Line 3 has no text."
    for name in ("out.parquet", "out.csv"):
        run(*job, "--output", tmp_path / name)
    table = pq.read_table(tmp_path / "out.parquet")
    assert table.schema == pa.schema(
        {"id": "string", "topic": "string", "topic_2": "string", "urgent": "bool", "stars": "int64"}
        | {"tags": pa.list_(pa.string()), "error_2": "string", "error": "string"}
    )
    assert table["error"].to_pylist() == [None, empty["error"], None]
    written = list(csv.DictReader((tmp_path / "out.csv").open(encoding="utf-8-sig")))
    for line, stored, cells in zip(
        (first, last), table.to_pylist()[::2], written[::2], strict=True
    ):
        record = {name: line[name] for name in FIELDS if name != "error"}
        jsonschema.validate({**record, "error": line["error_2"]}, RECORD)
        assert stored == {**record, **line["input"], "topic_2": record["topic"]} | {
            "error_2": "none",
            "error": None,
        }
        assert cells["topic_2"] == record["topic"].replace("=", "'=")
        assert [json.loads(cells[x]) for x in ("stars", "tags")] == [line["stars"], line["tags"]]


def test_an_answer_that_is_cut_off_is_an_error(tmp_path, job):
    with pytest.raises(InvalidRequestError, match="No row was answered"):
        run(*job, "--max-tokens", 3, "--raw", "--output", tmp_path / "out.jsonl")
    assert "cut off after 3 tokens. Raise --max-tokens" in (tmp_path / "out.jsonl").read_text()


def test_one_prompt_takes_a_schema_too(tmp_path, llama, job):
    flags = [llama, "A {ferry}", "--schema", tmp_path / "record.json", "--seed", 1]
    jsonschema.validate(json.loads(printed(*flags)), RECORD)
    with pytest.raises(InvalidRequestError, match="cut off"):
        run(*flags, "--max-tokens", 2)


def test_a_value_that_parquet_cannot_hold_fails_only_its_row(tmp_path, job):
    huge = {"type": "string", "format": "date", "const": "2023-02-29"}
    (tmp_path / "record.json").write_text(
        json.dumps({"properties": {"n": huge}, "required": ["n"]})
    )
    with pytest.raises(InvalidRequestError, match="No row was answered"):
        run(*job, "--output", tmp_path / "out.parquet")
    assert "Parquet can't hold as date32" in str(
        pq.read_table(tmp_path / "out.parquet")["error"][0]
    )


def test_a_schema_that_cannot_be_enforced_is_refused_once(tmp_path, job):
    (tmp_path / "record.json").write_text('{"properties": {"a": {"type": "text"}}}')
    with pytest.raises(InvalidRequestError, match="--schema can't be enforced"):
        run(*job, "--output", tmp_path / "out.parquet")
    assert not list(tmp_path.glob("out.*"))


class Part(pydantic.BaseModel):
    name: str
    price: float | None


class Order(pydantic.BaseModel):
    day: date
    sent: datetime | None
    parts: list[Part]
    counts: dict[str, int]
    either: int | str


class Tree(pydantic.BaseModel):
    left: "Tree | None"
    right: "Tree | None"


def types_of(model):
    return column_types(enforced(read_schema(json.dumps(model.model_json_schema()))))


def test_pydantics_types_become_arrows():
    part = {"name": "oar", "price": None}
    answer = {"day": "2024-02-29", "sent": "2024-03-01T01:00:00+01:00", "parts": [part]}
    answer |= {"counts": {"a": 1}, "either": "1"}
    columns = {
        name: pa.array([kind.convert(answer[name])], kind.arrow)
        for name, kind in types_of(Order).items()
    }
    assert pa.table(columns).to_pylist() == [
        {"day": date(2024, 2, 29), "sent": datetime(2024, 3, 1, tzinfo=timezone.utc)}
        | {"parts": [part], "counts": [("a", 1)], "either": '"1"'}
    ]


def test_a_schema_that_refers_to_itself_ends_in_json():
    tree, left = None, types_of(Tree)["left"]
    for _ in range(9):
        tree = {"left": tree, "right": None}
    [stored] = pa.array([left.convert(tree)], left.arrow).to_pylist()
    for _ in range(8):
        stored = stored["left"]
    assert json.loads(stored) == {"left": None, "right": None}


@pytest.mark.parametrize(
    "wrapped",
    [
        {"name": "record", "schema": RECORD},
        {"type": "json_schema", "json_schema": {"name": "record", "schema": RECORD}},
    ],
)
def test_a_schema_may_be_wrapped_as_for_openai_or_in_markdown(wrapped):
    assert read_schema(f"```json\r\n{json.dumps(wrapped)}\r\n```") == read_schema(
        json.dumps(RECORD)
    )


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"topic": "string"}', "lists its properties"),
        ('{"type": "array", "items": {}}', "must be 'object', for columns, not 'array'"),
        ("[]", "lists its properties"),
        ('{"properties": {"a": "string"}}', "'a' needs a schema"),
        ('{"properties": {"a": {}}, "required": ["A"]}', "requires 'A'"),
        ('{"properties": {"a": {}, "a": {}}}', "'a' 2 times"),
        ('{\n"properties": {"a": {}},\n}', "Line [23] isn't JSON"),
        ('{"properties": {"a": {"minimum": NaN}}}', "isn't JSON"),
        ("[" * 9999, "nested"),
    ],
)
def test_a_wrong_schema_is_told_why(text, message):
    with pytest.raises(InvalidRequestError, match=message):
        read_schema(text)
