"""A second load, from the cache of packed weights, beside reading that cache's file."""

import argparse
import os
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np

import inferry


def compare(model: str, precision: str, rounds: int) -> None:
    def load() -> float:
        start = time.perf_counter()
        with inferry.Generator(model, precision=precision):
            return time.perf_counter() - start

    def read() -> float:
        start = time.perf_counter()
        np.fromfile(file, np.uint8)
        return time.perf_counter() - start

    def forget() -> None:
        with file.open("rb") as stream:
            os.posix_fadvise(stream.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)

    first = load()
    [file] = Path(os.environ["INFERRY_CACHE"]).glob("*/*")
    print(f"{precision}: {file.stat().st_size / 1e9:.2f} GB. The first load takes {first:.1f} s.")
    for place, prepare in (("memory", int), ("disk", forget)):
        times = [[(prepare(), way())[1] for way in (load, read)] for _ in range(rounds)]
        loading, reading = map(statistics.median, zip(*times, strict=True))
        print(
            f"  From {place}: {loading:.2f} s, to {reading:.2f} s reading: {loading / reading:.2f}x"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    for precision in ("int4", "int8", "bf16"):
        with tempfile.TemporaryDirectory() as os.environ["INFERRY_CACHE"]:
            compare(args.model, precision, args.rounds)


if __name__ == "__main__":
    main()
