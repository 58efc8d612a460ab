"""`inferry check`, and so the reading, completing and checking of configs."""

import subprocess

import hypothesis
import hypothesis.strategies as st
import pytest
import zoo
from support import INFERRY

from inferry.repository.building import BuildOptions
from inferry.repository.config import schema
from inferry.repository.config.report import ConfigError, Report
from inferry.repository.config.text import read_config, read_labels
from inferry.tools.check import check

GRAPH = zoo.times(2, "N, 128")
GOOD = """max_batch_size: 8
input [
  {
    name: "x"  # what goes in: [ {
    data_type: TYPE_FP32
    dims: [ 128 ]
  }
]
output [{ name: "y", data_type: TYPE_FP32, dims: [128] }]
"""


def errors(path):
    findings = [each for verdict in check(path, BuildOptions()) for each in verdict.findings]
    return [str(each).partition("/m/")[2] for each in findings if each.is_error]


def run(path):
    return subprocess.run([*INFERRY, "check", path], capture_output=True, text=True)


def test_the_command(tmp_path):
    model = zoo.onnx_model(tmp_path, "m", GRAPH)
    for path in (tmp_path, model, model / "1" / "model.onnx"):
        ended = run(path)
        assert ended.returncode == 0
        assert all(part in ended.stdout for part in ("x: FP32 [-1, 128]", "dynamic_batching {"))
    (model / "config.pbtxt").write_text(GOOD.replace("[ 128 ]", "[-1, 128]"))
    ended = run(tmp_path)
    assert ended.returncode == 1
    assert f"error: {model}/config.pbtxt:6: With batching on" in ended.stdout
    assert "Write dims: [128]." in ended.stdout
    alone = run(model / "config.pbtxt")  # where that may be what was meant
    assert (alone.returncode, "write dims: [128]" in alone.stdout) == (0, True)
    assert "no file or folder" in run(tmp_path / "nothing").stderr


@pytest.mark.parametrize(
    ("old", "new", "line", "mend"),
    [
        ("max_batch_size", "max_batchsize", 1, "Write max_batch_size."),
        ("8\n", "${SIZE}\n", 1, "${SIZE} is a template's placeholder"),
        ("8\n", "8\nmax_batch_size: 4\n", 2, "Keep one."),
        ("8\n", "-8\n", 1, "Write 0"),
        ('"x"', "\u201cx\u201d", 4, "straight ones"),
        ('"x"', '"z"', 4, "Write one of: x."),
        ("TYPE_FP32\n", "FLOAT32\n", 5, "Write TYPE_FP32."),
        ("TYPE_FP32\n", "TYPE_INT8\n", 5, "Write TYPE_FP32."),
        ("    data_type: TYPE_FP32\n", "", 3, "has no data_type"),
        ("[ 128 ]", "[ 64 ]", 6, "Write dims: [128]."),
        ("[ 128 ]", "[ 0 ]", 6, "sizes above 0"),
        ("[ 128 ]", "[ 128 ]\n reshape { shape: [64] }", 7, "same number of elements"),
        ("[ 128 ]", "[ 128 ]\n format: FORMAT_NCHW", 7, "is for 3 dims"),
        ("[128] }]", '[128] label_filename: "../../x" }]', 9, "leads out"),
        ("[128] }]", '[128] label_filename: "none" }]', 9, "No such file"),
        ("[128] }]", "[128] }", 9, "Check the brackets"),
        ("8\n", '8\nname: "other"\n', 2, "rename the folder"),
        ("8\n", '8\nbackend: "dali"\n', 2, "Export the model to ONNX"),
        ("8\n", '8\ndefault_model_filename: "a.onnx"\n', 2, "has model.onnx, and no a.onnx"),
        ("8\n", "8\ninstance_group [{ count: 1 },\n { kind: KIND_GPU gpus: 77 }]\n", 3, "KIND_CPU"),
        ("8\n", "8\ndynamic_batching {\n preferred_batch_size: [16] }\n", 3, "raise max_batch"),
        ("8\n", "8\ndynamic_batching { priority_levels: 2 }\n", 2, "from 1 to 2"),
        ("8\n", "8\nversion_policy { specific { versions: 2 } }\n", 2, "no version to serve"),
        ("8\n", "8\nmodel_warmup { name: 'w' }\n", 2, "lacks the input 'x'"),
        (
            "8\n",
            "8\nsequence_batching {}\nresponse_cache { enable: true }\n",
            3,
            "Remove the cache",
        ),
        (
            "8\n",
            "8\nsequence_batching { control_input { name: 's' control {} } }\n",
            2,
            "two values",
        ),
        ("8\n", "8\n" + zoo.parameters(inferry__retry="maybe"), 2, '"true" or "false"'),
        ("8\n", "8\ndynamic_batching {}\n" + zoo.parameters(inferry__pad="x=0"), 3, "with -1"),
    ],
)
def test_an_error_gives_its_line_and_its_mend(tmp_path, old, new, line, mend):
    zoo.onnx_model(tmp_path, "m", GRAPH, GOOD.replace(old, new, 1))
    found = errors(tmp_path)
    assert any(each.startswith(f"config.pbtxt:{line}: ") and mend in each for each in found), found


@pytest.mark.parametrize(
    ("steps", "mend"),
    [
        ([("a", {"x": "x"}, {"y": "t"})], "No step gives 'y'"),
        ([("a", {"x": "t"}, {"y": "y"})], "No input or step gives the tensor 't'"),
        ([("a", {"x": "x"}, {"y": "y"})] * 2, "two sources"),
        ([("a", {"x": "x", "z": "t"}, {"y": "y"}), ("a", {"x": "y"}, {"y": "t"})], "circle"),
        ([("a", {"z": "x"}, {"y": "y"})], "write one of: x"),
        ([("narrow", {"x": "x"}, {"y": "y"})], "Make them agree"),
        ([("nobody", {"x": "x"}, {"y": "y"})], "no model 'nobody'"),
        ([("m", {"x": "x"}, {"y": "y"})], "a step of itself"),
    ],
)
def test_faults_of_ensembles(tmp_path, steps, mend):
    zoo.onnx_model(tmp_path, "a", GRAPH)
    zoo.onnx_model(tmp_path, "narrow", zoo.times(2))
    zoo.ensemble(tmp_path, "m", GOOD, *(zoo.step(*each) for each in steps))
    assert any(mend in each and each.startswith("config.pbtxt:") for each in errors(tmp_path))


def test_what_a_lone_config_lacks_is_only_noted(tmp_path):
    file = tmp_path / "config.pbtxt"
    file.write_text(
        f'name: "far" backend: "dali" instance_group {{ kind: KIND_GPU gpus: 77 }} {GOOD}'
    )
    (verdict,) = check(file, BuildOptions())
    assert [each.is_error for each in verdict.findings] == [False] * 4
    made = zoo.ensemble(tmp_path, "e", GOOD, zoo.step("far", {"x": "x"}, {"y": "y"}))
    assert errors(made / "config.pbtxt") == []
    assert errors(made)


@pytest.mark.parametrize(
    ("shape", "config", "batch_size", "dims", "reshape"),
    [
        ("N, 4", None, 4, [4], None),
        ("N, 4", "max_batch_size: 0", 0, [-1, 4], None),
        ("N, T", "max_batch_size: 16", 16, [-1], None),
        ("N", None, 4, [1], []),
        ("1, 4", None, 0, [1, 4], None),
        ("N, 4", zoo.tensor("input", "x", dims=[-1, 4]), 0, [-1, 4], None),
    ],
)
def test_completion(tmp_path, shape, config, batch_size, dims, reshape):
    zoo.onnx_model(tmp_path, "m", zoo.times(2, shape), config)
    config = schema.to_json(check(tmp_path, BuildOptions())[0].config)
    assert (config["max_batch_size"], "dynamic_batching" in config) == (batch_size, batch_size > 0)
    assert (config["platform"], config["output"][0]["dims"]) == ("onnxruntime_onnx", dims)
    assert config["output"][0].get("reshape", {}).get("shape") == reshape


def test_a_graph_that_cannot_batch_and_completion_turned_off(tmp_path):
    zoo.onnx_model(tmp_path, "m", zoo.times(2, "2, 4"), "max_batch_size: 8")
    assert "Write max_batch_size: 0" in errors(tmp_path)[0]
    assert (
        "List the inputs" in check(tmp_path, BuildOptions(auto_complete=False))[0].findings[0].text
    )


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_files_as_editors_save_them(tmp_path, encoding, newline):
    file = tmp_path / "config.pbtxt"
    file.write_text(GOOD.replace("[ 128 ]", "[0]"), encoding, newline=newline)
    assert f"{file}:6: " in str(check(file, BuildOptions())[0].findings[0])
    file.write_text("gull \n\nhéron, grey\n\n", encoding, newline=newline)
    assert read_labels(file) == ["gull", "", "héron, grey"]


words = st.sampled_from([*GOOD.split(" "), *"{}[]<>:,;\n", "'a'", '"b"', "-", "parameters", "key"])


@hypothesis.settings(max_examples=300)
@hypothesis.given(st.lists(st.tuples(st.integers(0, 50), st.booleans(), words), max_size=3))
def test_any_text_is_checked_or_refused_with_a_line(tmp_path_factory, edits):
    parts = GOOD.split(" ")
    for place, replaces, word in edits:
        parts[place : place + replaces] = [word]
    file = tmp_path_factory.getbasetemp() / "fuzzed.pbtxt"
    file.write_text(" ".join(parts))
    for finding in check(file, BuildOptions())[0].findings:
        assert not finding.is_error or finding.place.rpartition(":")[2].isdigit()


def test_every_spelling_of_a_field_is_located(tmp_path):
    file, report = tmp_path / "config.pbtxt", Report("c")
    file.write_text(
        """name: "a" 'b'; input: < dims: -1 dims: 2 >
        input [] input [ {}, { name: "}" "]"
          dims: [] } ] output {}"""
    )
    read_config(file, report)
    for field in ("input[0].dims", "input[1]", "input[2].dims", "output.name", "backend"):
        report.note(field, field)
    assert [each.place for each in report.findings] == ["c:1", "c:2", "c:3", "c:3", "c"]
    file.write_bytes(b'#\nname: "caf\xe9"')
    with pytest.raises(ConfigError, match=":2: This isn't UTF-8"):
        read_config(file, report)
