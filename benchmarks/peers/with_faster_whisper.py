"""Reads a list of `.npy` recordings from each line, and prints faster-whisper's seconds and texts.

with_faster_whisper.py FOLDER
"""

import json
import sys
import time

import numpy as np
from faster_whisper import BatchedInferencePipeline, WhisperModel

model = WhisperModel(sys.argv[1], compute_type="int8", cpu_threads=2)
batched = BatchedInferencePipeline(model)
for line in sys.stdin:
    sounds = list(map(np.load, json.loads(line)))
    start = time.perf_counter()
    if len(sounds) == 1:
        segments, _ = model.transcribe(sounds[0], language="en", beam_size=1)
    else:  # its one way to batch clips: as windows of one recording
        clips = [{"start": 30 * i, "end": 30 * i + 30} for i in range(len(sounds))]
        joined = np.concatenate([np.pad(each, (0, 480_000 - len(each))) for each in sounds])
        segments, _ = batched.transcribe(joined, language="en", beam_size=1, clip_timestamps=clips)
    text = "".join(each.text for each in segments)
    print(json.dumps([time.perf_counter() - start, text]), flush=True)
