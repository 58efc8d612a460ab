"""Exports an image classifier in int8, as ONNX Runtime's and OpenVINO's own tools make it.

export_vit.py MODEL FOLDER
"""

import sys

import nncf
import onnx
import openvino
import torch
import transformers
from onnxruntime.quantization import quantize_dynamic

name, folder = sys.argv[1:]
model = transformers.AutoModelForImageClassification.from_pretrained(name).eval()
pixels = 2 * torch.rand(4, 3, 224, 224) - 1  # what it is calibrated on doesn't change its speed
exported = torch.onnx.export(
    model, (pixels,), dynamic_shapes=({0: torch.export.Dim.DYNAMIC},), verbose=False
).model_proto
exported.graph.ClearField("value_info")  # the quantizer trips over the shapes that it changes
onnx.save(exported, f"{folder}/fp32.onnx")
quantize_dynamic(f"{folder}/fp32.onnx", f"{folder}/int8.onnx")

samples = nncf.Dataset([each[None].numpy() for each in pixels])
converted = openvino.convert_model(model, example_input=pixels, input=[-1, 3, 224, 224])
quantized = nncf.quantize(converted, samples, model_type=nncf.ModelType.TRANSFORMER)
openvino.save_model(quantized, f"{folder}/int8.xml")
