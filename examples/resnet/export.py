"""Completes the repository in `models/`: exports ResNet-50 to ONNX, and writes its labels.

Needs torch, transformers and onnxscript. A folder may be given in place of `models/`.
"""

import shutil
import sys
from pathlib import Path

import torch
from transformers import AutoModelForImageClassification


def export(models: Path) -> None:
    model = AutoModelForImageClassification.from_pretrained("microsoft/resnet-50").eval()
    for name in ("resnet50", "resnet50_nchw", "classify"):
        (models / name / "1").mkdir(parents=True, exist_ok=True)
    file = models / "resnet50" / "1" / "model.onnx"
    torch.onnx.export(
        model,
        (torch.zeros(2, 3, 224, 224),),
        file,
        input_names=["pixels"],
        output_names=["logits"],
        dynamic_shapes=[{0: "batch"}],
        external_data=False,
        verbose=False,
    )
    shutil.copy(file, models / "resnet50_nchw" / "1")
    labels = "".join(f"{model.config.id2label[i]}\n" for i in range(1000))
    for name in ("resnet50_nchw", "classify"):
        (models / name / "labels.txt").write_text(labels)


if __name__ == "__main__":
    export(Path(sys.argv[1]) if sys.argv[1:] else Path(__file__).with_name("models"))
