"""What users type is read rightly or refused with a cause, however it is spoiled."""

import io
import json
import zipfile
from contextlib import suppress

import hypothesis.strategies as st
import openpyxl
import pyarrow as pa
import pytest
from file_jobs import rows_in
from fuzz.noise import fuzzing, spoiled_bytes, spoiled_json, spoiled_words
from hypothesis import example, given

from inferry.core.errors import InvalidRequestError, LoadError
from inferry.core.text import decode
from inferry.repository.rollout.plan import ROLLOUT_FILE, read_rollout
from inferry.repository.stores.address import is_address, read_address
from inferry.repository.tfserving.model_list import linked_repository, read_model_list
from inferry.tasks.chat.schemas import enforced
from inferry.tools.files.arrow_types import column_types
from inferry.tools.files.schema import read_schema, record_columns
from inferry.tools.files.template import Template


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    made = tmp_path_factory.mktemp("typed")
    for version in "123":
        (made / "base" / version).mkdir(parents=True)
    return made


def spoiled(text):
    return spoiled_words(text.encode()) | spoiled_bytes(text.encode())


ROLLOUT = """[weights]
1 = 90
canary = 10
[labels]
canary = 2
[shadow]
version = 3
tolerance = 0.1"""


@fuzzing(200)
@given(spoiled(ROLLOUT))
def test_a_rollout(folder, content):
    (folder / ROLLOUT_FILE).write_bytes(content)
    with suppress(LoadError):
        plan = read_rollout(folder, [1, 2, 3])
        assert {*plan.weights, *plan.labels.values()} <= {1, 2, 3} - {plan.shadow}
        assert not plan.weights or 0 < sum(plan.weights.values()) < float("inf")


MODEL_LIST = """model_config_list {
  config { name: "a" base_path: "base" model_version_policy { specific { versions: 1 versions: 2 } }
    version_labels { key: "stable" value: 1 } }
  config { name: "b" base_path: "base" model_version_policy { latest { num_versions: 2 } } }
}"""


@fuzzing(200)
@given(spoiled(MODEL_LIST))
@example(MODEL_LIST.replace('"a"', r'"a\0"').encode())
@example(MODEL_LIST.replace('"base"', r'"base\0"').encode())
@example(MODEL_LIST.replace('"base"', '"~nobody-here/base"').encode())
def test_tf_servings_list_of_models(folder, content):
    (file := folder / "models.config").write_bytes(content)
    with pytest.MonkeyPatch.context() as patch, suppress(LoadError):
        patch.chdir(folder)
        models = read_model_list(file)
        with linked_repository(lambda: models, 0, 0) as root:
            assert sorted(x.name for x in root.iterdir()) == sorted(x.name for x in models)


ADDRESSES = ["s3://bucket/a/b", "s3://https://host:9000/bucket/a", "s3://[::1]:9000/bucket"]
ADDRESSES += ["gs://bucket/a.b/", "as://account/container/a"]


@fuzzing(200)
@given(st.sampled_from(ADDRESSES).flatmap(spoiled))
def test_an_address_reads_back_as_itself(content):
    """It is only parsed."""
    with suppress(LoadError):
        if is_address(text := content.decode(errors="surrogateescape")):
            address = read_address(text)
            assert read_address(str(address)) == address
            assert not {".", ".."} & {address.bucket, *address.key.split("/")}


@fuzzing(150)
@given(spoiled("Is {{this}} about { topic }? {Price.net: EUR} {topic}"))
def test_a_template_holds_each_cell_where_it_says(content):
    with suppress(InvalidRequestError):
        template = Template(content.decode(errors="surrogateescape"))
        cells = {name: f"{{{i}}}" for i, name in enumerate(template.names)}
        text, spans = template.fill(cells)
        assert {text[start:end] for start, end in spans} == {*cells.values()}


FIELDS = {
    "a": {"enum": ["x", None]},
    "b": {"type": "array", "items": {"$ref": "#/$defs/c"}},
    "c": {"anyOf": [{"type": "string", "format": "date"}, {"type": "null"}]},
    "d": {"type": ["integer", "number"]},
}
PART = {"type": "object", "properties": {"e": {"const": 1}}}
SCHEMA = {"type": "object", "properties": FIELDS, "required": ["a"], "$defs": {"c": PART}}


@fuzzing(150)
@given(st.sampled_from([SCHEMA, {"json_schema": {"schema": SCHEMA}}]).flatmap(spoiled_json))
@example(b"9" * 5000)
def test_a_schema_gives_each_field_a_column(generator, content):
    with suppress(InvalidRequestError):
        schema = read_schema(decode(content))
        wanted = {"type": "json_schema", "json_schema": {"name": "a", "schema": schema}}
        generator.chat([{"role": "user", "content": "a"}], response_format=wanted, max_tokens=1)
        types = column_types(enforced(record_columns(schema)))
        columns = pa.schema({name: each.arrow for name, each in types.items()})
        assert len(columns) == len(schema["properties"])
        json.dumps(schema, allow_nan=False)


@pytest.fixture(scope="module")
def workbook_parts():
    book = openpyxl.Workbook()
    for row in (["id", "text"], [7, "a"], ["=1+1", 0.5]):
        book.active.append(row)
    book.active["A2"].number_format = "000"
    book.active.merge_cells("B3:B4")
    book.save(stream := io.BytesIO())
    with zipfile.ZipFile(stream) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


PARTS = ["xl/worksheets/sheet1.xml"] * 4 + ["xl/workbook.xml", "xl/styles.xml", None]


@fuzzing(8, share=0.05)
@given(st.sampled_from(PARTS), st.data())
def test_a_workbook(folder, workbook_parts, part, data):
    with zipfile.ZipFile(file := folder / "in.xlsx", "w") as archive:
        for name, content in workbook_parts.items():
            spoil = spoiled_words if name == part else st.just
            archive.writestr(zipfile.ZipInfo(name), data.draw(spoil(content)))
    if not part:  # the archive's own list of files, which is at its end
        content = file.read_bytes()
        file.write_bytes(content[:-200] + data.draw(spoiled_bytes(content[-200:])))
    with suppress(InvalidRequestError):
        assert len(rows_in(file, "text")) <= 2**20
