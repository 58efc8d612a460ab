"""Writing model repositories."""

import shutil
from pathlib import Path

import numpy as np
import onnx
import onnx.parser

from inferry.core.tensors import DTYPES

PYTHON_MODEL = Path(__file__).with_name("python_model.py")
DATATYPES = list(DTYPES)


def tensor(role, name, datatype="FP32", dims=(-1,), extra=""):
    kind = datatype.replace("BYTES", "STRING")
    return f' {role} {{ name: "{name}" data_type: TYPE_{kind} dims: {list(dims)} {extra} }}\n'


def parameters(**values):
    entry = 'parameters {{ key: "{}" value {{ string_value: "{}" }} }}\n'
    return "".join(entry.format(key.replace("__", "."), value) for key, value in values.items())


def control(name, kind, values):
    given = f"kind: CONTROL_SEQUENCE_{kind} {values}"
    return f'control_input {{ name: "{name}" control {{ {given} }} }}'


def step(model, inputs, outputs):
    maps = [("input_map", inputs), ("output_map", outputs)]
    pairs = [f'{role} {{ key: "{k}" value: "{v}" }}' for role, map in maps for k, v in map.items()]
    return f'step {{ model_name: "{model}" model_version: -1 {" ".join(pairs)} }}\n'


XY = tensor("input", "x") + tensor("output", "y")
PID = tensor("output", "pid", "INT32", [1])
SCALE = XY + PID
DECOUPLED = "model_transaction_policy { decoupled: true }\n"
COUNT = tensor("input", "x", "INT32", [1]) + tensor("output", "i", "INT32", [1]) + DECOUPLED


def folder(root, name, config=None, versions=(1,)):
    for version in versions:
        (root / name / str(version)).mkdir(parents=True, exist_ok=True)
    if config is not None:
        (root / name / ".new").write_text(config)
        (root / name / ".new").rename(root / name / "config.pbtxt")  # never seen half written
    return root / name


def python(root, name, act, config, versions=(1,), **settings):
    config = f'backend: "python"\n{config}\n{parameters(act=act, **settings)}'
    made = folder(
        root,
        name,
        config + "instance_group { kind: KIND_CPU }" * ("instance_" not in config),
        versions,
    )
    for version in versions:
        shutil.copy(PYTHON_MODEL, made / str(version) / "model.py")
    return made


def ensemble(root, name, config, *steps):
    scheduling = f"ensemble_scheduling {{\n{''.join(steps)}}}"
    return folder(root, name, f'platform: "ensemble"\n{config}\n{scheduling}')


def graph(file, text):
    """Saves an ONNX graph that is given in ONNX's own syntax."""
    file.parent.mkdir(parents=True, exist_ok=True)
    onnx.save(onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["": 18]> g {text}'), file)
    return file


def times(factor, shape="N, 4"):
    return f"(float[{shape}] x) => (float[{shape}] y) <float k = {{{factor}}}> {{ y = Mul(x, k) }}"


def onnx_model(root, name, text, config=None, version=1):
    graph(root / name / str(version) / "model.onnx", text)
    return folder(root, name, config, [version])


def sample(datatype, shape=(2, 3)):
    """Values from the edges of a type."""
    dtype = DTYPES[datatype]
    if datatype == "BYTES":
        values = [b"", "渡し船".encode(), b'a "b"\n', b"NaN", b"null", b"x" * 300]
    elif dtype.kind in "iu":
        values = [np.iinfo(dtype).min, np.iinfo(dtype).max, 0, 1, 2, 100]
    else:
        values = [0, 1, 0.5, -2.25, 0, 384]
    return np.resize(np.array(values, dtype), shape)


def common(root):
    """The models on which Inferry and Triton must agree."""
    for name, types in (("echo", [t for t in DATATYPES if t != "BF16"]), ("echo_bf16", ["BF16"])):
        config = "".join(
            tensor("input", each, each, [-1], "optional: true")
            + tensor("output", f"{each}_out", each)
            for each in types
        )
        python(root, name, "echo", f"max_batch_size: 8\n{config}")
    labelled = tensor("input", "x") + tensor("output", "y", extra='label_filename: "labels"') + PID
    config = f"max_batch_size: 4 dynamic_batching {{}} version_policy {{ all {{}} }}\n{labelled}"
    (python(root, "scale", "scale", config, versions=(2, 3)) / "labels").write_text("a\nb\nc\n")
    python(root, "whole", "scale", XY + "response_cache { enable: true }", factor=10)
    python(root, "count", "count", COUNT)
    flat = {
        role: tensor(role, "flat", "FP32", [1], "reshape { shape: [] }")
        for role in ("input", "output")
    }
    config = tensor("input", "grid", "INT8", [6], "reshape { shape: [2, 3] } optional: true")
    config += "".join(flat.values()) + tensor("output", "facts", "BYTES", [1])
    python(root, "tell", "tell", f"max_batch_size: 2\n{config}")
    config = tensor("input", "model", "BYTES", [1]) + XY.replace("[-1]", "[1, -1]")
    python(root, "call", "call", config)
    batching = [
        "oldest { max_candidate_sequences: 8 } max_sequence_idle_microseconds: 60000000",
        control("start", "START", "fp32_false_true: [0, 1]"),
        control("end", "END", "int32_false_true: [5, 6]"),
        control("ready", "READY", "bool_false_true: [false, true]"),
        control("id", "CORRID", "data_type: TYPE_UINT64"),
    ]
    config = XY + tensor("output", "facts", "BYTES", [1])
    config += f"max_batch_size: 4 sequence_batching {{ {' '.join(batching)} }}"
    python(root, "add_up", "add_up", config)
    ensemble(
        root,
        "diamond",
        "max_batch_size: 4\n" + XY + tensor("output", "z"),
        step("scale", {"x": "middle"}, {"y": "y"}),
        step("scale", {"x": "x"}, {"y": "middle"}),
        step("echo", {"FP32": "middle"}, {"FP32_out": "z"}),
    )
    return root
