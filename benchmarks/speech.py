"""whisper-small in int8 beside its peers, greedily, on speech made with espeak-ng."""

import argparse
import json
import re
import statistics
import subprocess
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from subprocess import PIPE

import numpy as np
from sounds import speech

import inferry

MODEL = "openai/whisper-small"
PROSE = (Path(__file__).parents[1] / "tests/data/prose.txt").read_text()


def error_rate(heard: str, said: str) -> float:
    """Of words, without case or punctuation."""
    ours, true = (re.findall(r"\w+", each.lower()) for each in (heard, said))
    costs = list(range(len(true) + 1))
    for word in ours:
        before, costs = costs, [costs[0] + 1]
        for i, right in enumerate(true):
            costs.append(min(before[i] + (word != right), before[i + 1] + 1, costs[i] + 1))
    return costs[-1] / len(true)


def ours(precision: str, sounds: list[np.ndarray]) -> tuple[float, str]:
    """Loaded anew each time, or it would find the sounds in its cache."""
    with inferry.Transcriber(MODEL, precision=precision, threads=2) as transcriber:
        start = time.perf_counter()
        with ThreadPoolExecutor(len(sounds)) as pool:
            heard = list(pool.map(partial(transcriber.transcribe, language="en"), sounds))
        return time.perf_counter() - start, " ".join(each.text for each in heard)


def theirs(peer: subprocess.Popen[str], sounds: list[np.ndarray]) -> tuple[float, str]:
    with tempfile.TemporaryDirectory() as folder:
        files = [f"{folder}/{i}.npy" for i in range(len(sounds))]
        for file, sound in zip(files, sounds, strict=True):
            np.save(file, sound)
        print(json.dumps(files), file=peer.stdin, flush=True)
        return tuple(json.loads(peer.stdout.readline()))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("peers", type=Path)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    scripts, folder = Path(__file__).parent / "peers", args.peers / "models" / MODEL
    peers = {
        "faster-whisper": ("encoder-env", "with_faster_whisper.py", folder),
        "OpenVINO GenAI": ("env", "with_openvino_whisper.py", folder / "openvino-int8"),
    }
    words = " ".join(PROSE.split())
    workloads = {
        "Two minutes": [" ".join(words.split()[:320])],
        "8 clips": re.split(r"(?<=\.) ", words)[:8],
    }
    with ExitStack() as stack:
        contenders = {"Inferry": partial(ours, "int8")}
        for name, (env, script, model) in peers.items():
            command = [args.peers / env / "bin/python", scripts / script, model]
            peer = subprocess.Popen(command, stdin=PIPE, stdout=PIPE, text=True)
            contenders[name] = partial(theirs, stack.enter_context(peer))
        for workload, texts in workloads.items():
            sounds, said = list(map(speech, texts)), " ".join(texts)
            rounds = [[run(sounds) for run in contenders.values()] for _ in range(args.rounds)]
            results = dict(zip(contenders, zip(*rounds, strict=True), strict=True))
            if len(texts) == 1:
                results["Inferry in fp32, once"] = (ours("fp32", sounds),)
            print(f"{workload}, {sum(map(len, sounds)) / 16_000:.0f} s of speech")
            for name, own in results.items():
                seconds, errors = statistics.median(x for x, _ in own), error_rate(own[0][1], said)
                print(f"  {name:22} {seconds:5.1f} s, {errors:.1%} of words wrong", flush=True)


if __name__ == "__main__":
    main()
