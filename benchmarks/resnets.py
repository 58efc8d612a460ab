"""ResNet-50 with random weights, in each framework: `python resnets.py FRAMEWORK FOLDER`."""

import os
import sys
from pathlib import Path

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
os.environ["FLAGS_enable_pir_api"] = "0"  # noqa: SIM112


def torch(folder: Path) -> None:
    import torch
    from transformers import ResNetConfig, ResNetForImageClassification

    class Logits(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.net = ResNetForImageClassification(ResNetConfig(num_labels=1000))

        def forward(self, x: torch.Tensor) -> torch.Tensor:
            return self.net(x).logits

    traced = torch.jit.trace(Logits().eval(), sample := torch.zeros(1, 3, 224, 224))
    traced.save(folder / "model.pt")
    axes = {"x": {0: "batch"}, "y": {0: "batch"}}
    names = {"input_names": ["x"], "output_names": ["y"], "dynamic_axes": axes}
    torch.onnx.export(traced, (sample,), folder / "model.onnx", dynamo=False, **names)


def tensorflow(folder: Path) -> None:
    import keras

    model = keras.applications.ResNet50(
        weights=None, input_tensor=keras.Input((224, 224, 3), name="x")
    )
    model.export(folder / "model.savedmodel", verbose=False)


def paddle(folder: Path) -> None:
    """Operator by operator, since Paddle 3 no longer saves its layers as Paddle Lite reads them.

    The batch norms are folded into the convolutions, as an optimiser leaves them.
    """
    import paddle
    from paddle.base.layer_helper import LayerHelper

    def apply(operator: str, inputs: dict, result: str = "Out", **attributes: object) -> object:
        helper = LayerHelper(operator)
        out = helper.create_variable_for_type_inference("float32")
        helper.append_op(type=operator, inputs=inputs, outputs={result: out}, attrs=attributes)
        return out

    def weight(*shape: int) -> object:
        start = paddle.nn.initializer.Normal(std=0.02)
        return paddle.static.create_parameter(shape, "float32", default_initializer=start)

    def conv(x: object, width: int, size: int, stride: int = 1) -> object:
        inputs = {"Input": x, "Filter": weight(width, x.shape[1], size, size)}
        y = apply("conv2d", inputs, "Output", strides=[stride] * 2, paddings=[size // 2] * 2)
        return apply("elementwise_add", {"X": y, "Y": weight(width)}, axis=1)

    def relu(x: object) -> object:
        return apply("relu", {"X": x})

    paddle.enable_static()
    pixels = paddle.static.data("x", [None, 3, 224, 224])
    window = {"ksize": [3, 3], "strides": [2, 2], "paddings": [1, 1]}
    x = apply("pool2d", {"X": relu(conv(pixels, 64, 7, 2))}, pooling_type="max", **window)
    for width, blocks in ((64, 3), (128, 4), (256, 6), (512, 3)):
        for block in range(blocks):
            stride = 2 if width > 64 and not block else 1
            y = conv(relu(conv(relu(conv(x, width, 1)), width, 3, stride)), 4 * width, 1)
            skip = x if block else conv(x, 4 * width, 1, stride)
            x = relu(apply("elementwise_add", {"X": y, "Y": skip}))
    x = apply("pool2d", {"X": x}, pooling_type="avg", ksize=[7, 7])
    executor = paddle.static.Executor()
    logits = conv(x, 1000, 1)
    executor.run(paddle.static.default_startup_program())
    paddle.static.save_inference_model(str(folder / "model"), [pixels], [logits], executor)


if __name__ == "__main__":
    globals()[sys.argv[1]](Path(sys.argv[2]))
