"""Saves one small function in each framework: `python make.py FRAMEWORK`.

The files are kept, so that the tests needn't import every framework, and read files that an
earlier version wrote. `paddle_lite` needs Python 3.10, and `pdmodel` needs FLAGS_enable_pir_api=0.
"""

import io
import os
import sys
import zipfile
from pathlib import Path

import numpy as np

os.environ["OPENVINO_TELEMETRY_OPTOUT"] = "1"

HERE = Path(__file__).parent
W = np.sin(np.arange(64 * 8, dtype=np.float32)).reshape(64, 8)


def expected(x, shift):
    return np.maximum(x @ W, 0) + shift, x.sum(axis=1, keepdims=True)


def torch():
    import openvino
    import torch

    class Net(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.w = torch.nn.Parameter(torch.tensor(W))

        def forward(self, x, shift):
            return torch.relu(x @ self.w) + shift, x.sum(1, keepdim=True)

    sample, free = (torch.zeros(2, 64), torch.zeros(2, 1)), [{0: torch.export.Dim("n")}] * 2
    torch.jit.save(torch.jit.trace(Net().eval(), sample), traced := io.BytesIO())
    with zipfile.ZipFile(traced) as source, zipfile.ZipFile(HERE / "model.pt", "w") as target:
        for name in source.namelist():
            if not name.endswith(".debug_pkl"):  # which holds the paths of source files
                target.writestr(name, source.read(name))
    program = torch.export.export(Net().eval(), sample, dynamic_shapes=free)
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)
    torch.export.save(program, HERE / "model.pt2")
    names = {"input_names": ["x", "shift"], "output_names": ["y", "z"]}
    axes = {name: {0: "n"} for name in ("x", "shift", "y", "z")}
    torch.onnx.export(Net(), sample, HERE / "model.onnx", dynamo=False, dynamic_axes=axes, **names)
    graph = openvino.Core().read_model(HERE / "model.onnx")
    openvino.save_model(graph, HERE / "model.xml", compress_to_fp16=False)


def tensorflow():
    import tensorflow as tf

    specs = [tf.TensorSpec([None, 64], name="x"), tf.TensorSpec([None, 1], name="shift")]

    def net(x, shift, w):
        y = tf.add(tf.nn.relu(x @ w), shift, name="y")
        return {"y": y, "z": tf.reduce_sum(x, 1, keepdims=True, name="z")}

    module = tf.Module()
    module.w = tf.Variable(W)
    module.call = tf.function(lambda x, shift: net(x, shift, module.w), input_signature=specs)
    length = tf.function(lambda data: {"size": tf.strings.length(data), "same_bytes": data})
    signatures = {
        "serving_default": module.call,
        "length": length.get_concrete_function(tf.TensorSpec([None], tf.string)),
    }
    tf.saved_model.save(module, str(HERE / "model.savedmodel"), signatures)
    converter = tf.lite.TFLiteConverter.from_saved_model(
        str(HERE / "model.savedmodel"), ["serving_default"]
    )
    (HERE / "model.tflite").write_bytes(converter.convert())
    with tf.Graph().as_default() as graph:
        net(*(tf.compat.v1.placeholder(x.dtype, x.shape, x.name) for x in specs), W)
    (HERE / "model.graphdef").write_bytes(graph.as_graph_def().SerializeToString())


def paddle():
    import paddle

    class Net(paddle.nn.Layer):
        def __init__(self):
            super().__init__()
            self.w = self.create_parameter(W.shape)
            self.w.set_value(W)

        def forward(self, x, shift):
            return paddle.nn.functional.relu(x @ self.w) + shift, x.sum(1, keepdim=True)

    specs = [paddle.static.InputSpec([None, n], name=x) for x, n in (("x", 64), ("shift", 1))]
    paddle.jit.save(Net(), str(HERE / "model"), specs)


def pdmodel():
    import paddle
    from paddle.base.layer_helper import LayerHelper
    from paddle.base.proto import framework_pb2

    def apply(operator, *operands, **attributes):
        helper = LayerHelper(operator)
        out = helper.create_variable_for_type_inference("float32")
        inputs = dict(zip("XY", operands, strict=False))
        helper.append_op(type=operator, inputs=inputs, outputs={"Out": out}, attrs=attributes)
        return out

    paddle.enable_static()
    x, shift = paddle.static.data("x", [None, 64]), paddle.static.data("shift", [None, 1])
    start = paddle.nn.initializer.Assign(W)
    w = paddle.static.create_parameter(W.shape, "float32", default_initializer=start)
    y = apply("elementwise_add", apply("relu", apply("matmul_v2", x, w)), shift)
    z = apply("reduce_sum", x, dim=[1], keep_dim=True)
    executor = paddle.static.Executor()
    executor.run(paddle.static.default_startup_program())
    paddle.static.save_inference_model(str(HERE / "old"), [x, shift], [y, z], executor)
    program = framework_pb2.ProgramDesc.FromString((HERE / "old.pdmodel").read_bytes())
    for operator in program.blocks[0].ops:
        for stack in [each for each in operator.attrs if each.name == "op_callstack"]:
            operator.attrs.remove(stack)
    (HERE / "old.pdmodel").write_bytes(program.SerializeToString())


def paddle_lite():
    from paddlelite.lite import Opt

    Opt().run_optimize(
        "",
        str(HERE / "old.pdmodel"),
        str(HERE / "old.pdiparams"),
        "naive_buffer",
        "x86",
        str(HERE / "model"),
    )


if __name__ == "__main__":
    globals()[sys.argv[1]]()
