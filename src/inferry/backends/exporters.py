"""To ONNX, through each framework's own exporter. They are run in a worker process."""

import runpy
import sys
import tempfile
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from inferry.backends import store
from inferry.backends.base import Options
from inferry.backends.formats import Format, ModelFile
from inferry.backends.isolation import in_worker
from inferry.core.tensors import Tensors, TensorSpec

OPSET = 18


def as_onnx(file: ModelFile, options: Options) -> Path:
    """The file itself, or a Paddle model's conversion, which is cached."""
    if file.format is Format.ONNX:
        return file.path
    target = store.place(file, options, ".onnx", store.version_of("paddle2onnx"), OPSET)
    return store.kept(target, partial(in_worker, from_paddle, file, OPSET))


def from_paddle(file: ModelFile, opset: int, target: Path) -> None:
    import paddle2onnx

    # Whatever weights it is told of, it reads those that share the graph's stem.
    with tempfile.TemporaryDirectory() as folder:
        graph, weights = (Path(folder, f"model{x}") for x in (file.path.suffix, ".pdiparams"))
        graph.symlink_to(file.path.absolute())
        if file.weights:
            weights.symlink_to(file.weights.absolute())
        paddle2onnx.export(
            str(graph),
            str(weights),
            str(target),
            opset_version=opset,
            external_file=f"{target}.data",
            optimize_tool=None,  # one of its optimisers runs pip
        )
    _restore_names(file, target)


def _restore_names(file: ModelFile, target: Path) -> None:
    """paddle2onnx numbers a .pdmodel's outputs in place of naming them, and reverses its inputs."""
    import onnx

    from inferry.backends.paddle_files import read_program

    program, model = read_program(file), onnx.load(target, load_external_data=False)
    order = [spec.name for spec in program.inputs]
    model.graph.input.sort(key=lambda each: order.index(each.name))
    names = {f"fetch_name_{column}": spec.name for column, spec in enumerate(program.outputs)}
    for output in model.graph.output:
        if (name := names.get(output.name, output.name)) != output.name:
            model.graph.node.append(onnx.helper.make_node("Identity", [output.name], [name]))
            output.name = name
    order = list(names.values())
    model.graph.output.sort(key=lambda each: order.index(each.name))
    onnx.save(model, target)


def from_saved_model(file: ModelFile, opset: int, target: Path) -> None:
    sys.argv[1:] = ["--saved-model", str(file.path), "--opset", str(opset), "--output", str(target)]
    runpy.run_module("tf2onnx.convert", run_name="__main__")


def from_torch(
    file: ModelFile,
    opset: int,
    target: Path,
    inputs: Sequence[TensorSpec],
    outputs: Sequence[TensorSpec],
    sample: Tensors,
) -> None:
    """The inputs are in the order of the model's arguments."""
    import torch

    is_script = file.format is Format.TORCHSCRIPT
    free = {
        spec.name: {
            axis: f"{spec.name}_{axis}" if axis else "batch"
            for axis, size in enumerate(spec.shape)
            if size == -1
        }
        for spec in (*inputs, *outputs)
    }
    torch.onnx.export(
        torch.jit.load(file.path, "cpu").eval() if is_script else torch.export.load(file.path),  # type: ignore[no-untyped-call]
        tuple(torch.tensor(sample[spec.name]) for spec in inputs) if is_script else (),
        target,
        input_names=[spec.name for spec in inputs],
        output_names=[spec.name for spec in outputs],
        opset_version=opset,
        dynamo=not is_script,
        dynamic_axes=free if is_script else None,
        external_data=file.path.stat().st_size > 1 << 30,
    )
