"""Reads a list of `.npy` recordings from each line, and prints OpenVINO GenAI's seconds and texts.

with_openvino_whisper.py FOLDER
"""

import json
import sys
import time

import numpy as np
from openvino_genai import WhisperPipeline

pipeline = WhisperPipeline(sys.argv[1], "CPU", INFERENCE_NUM_THREADS=2)
for line in sys.stdin:
    sounds = list(map(np.load, json.loads(line)))
    start = time.perf_counter()
    heard = [pipeline.generate(each, language="<|en|>").texts[0] for each in sounds]
    print(json.dumps([time.perf_counter() - start, " ".join(heard)]), flush=True)
