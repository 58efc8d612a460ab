"""Exports an encoder to ONNX in int8, as ONNX Runtime's own tool makes it.

export_int8.py MODEL FOLDER
"""

import sys

import onnx
import torch
import transformers
from onnxruntime.quantization import quantize_dynamic

name, folder = sys.argv[1:]
model = transformers.AutoModel.from_pretrained(name, dtype=torch.float32).eval()
ids = torch.arange(400).reshape(2, 200)
free = {0: torch.export.Dim.DYNAMIC, 1: torch.export.Dim.DYNAMIC}
exported = torch.onnx.export(
    model, (ids, torch.ones_like(ids)), dynamic_shapes=(free, free), verbose=False
).model_proto
del exported.graph.value_info[
    :
]  # the quantizer transposes weights, and trips over their old shapes
onnx.save(exported, f"{folder}/fp32.onnx")
quantize_dynamic(f"{folder}/fp32.onnx", f"{folder}/int8.onnx")
