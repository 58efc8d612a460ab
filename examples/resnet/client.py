"""Classifies a picture three ways: python client.py PICTURE.jpg [HOST:PORT]

Needs tritonclient[http] and pillow.
"""

import runpy
import sys
from pathlib import Path

import numpy as np
from tritonclient.http import InferenceServerClient, InferInput, InferRequestedOutput

prepare = runpy.run_path(f"{Path(__file__).parent}/models/decode/1/pictures.py")["prepare"]


def classify(client, model, name, datatype, array):
    tensor = InferInput(name, list(array.shape), datatype).set_data_from_numpy(array)
    best = InferRequestedOutput("logits", class_count=1)
    return client.infer(model, [tensor], outputs=[best]).as_numpy("logits").item().decode()


if __name__ == "__main__":
    jpeg = Path(sys.argv[1]).read_bytes()
    pixels = prepare(jpeg)
    with InferenceServerClient(sys.argv[2] if sys.argv[2:] else "127.0.0.1:8000") as client:
        print("no config:", classify(client, "resnet50", "pixels", "FP32", pixels[None]))
        print("reshaped: ", classify(client, "resnet50_nchw", "pixels", "FP32", pixels))
        print(
            "ensemble: ", classify(client, "classify", "jpeg", "BYTES", np.array([[jpeg]], object))
        )
