"""Holds one peer's model, in the peers' environment, and times it on request.

    worker.py PEER FOLDER THREADS

Each line of input is `[prompts, new_tokens]` in JSON, and is answered with the seconds taken.
"""

import json
import os
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

os.environ["OPENVINO_TELEMETRY_OPTOUT"] = "1"

# Generates greedily with no early stop, and returns the number of new tokens for each prompt.
Generate = Callable[[list[list[int]], int], list[int]]


def openvino(attention: str, folder: str, threads: int) -> Generate:
    import numpy as np
    import openvino as ov
    import openvino_genai as genai

    pipeline = genai.LLMPipeline(
        f"{folder}/openvino", "CPU", ATTENTION_BACKEND=attention, INFERENCE_NUM_THREADS=threads
    )

    def generate(prompts: list[list[int]], new_tokens: int) -> list[int]:
        ids = np.array(prompts, np.int64)
        inputs = genai.TokenizedInputs(ov.Tensor(ids), ov.Tensor(np.ones_like(ids)))
        result = pipeline.generate(
            inputs, max_new_tokens=new_tokens, ignore_eos=True, do_sample=False
        )
        return [len(tokens) for tokens in result.tokens]

    return generate


def ctranslate2(folder: str, threads: int) -> Generate:
    import ctranslate2

    generator = ctranslate2.Generator(
        f"{folder}/ctranslate2", compute_type="int8", intra_threads=threads
    )
    vocabulary = json.loads(Path(folder, "ctranslate2/vocabulary.json").read_bytes())

    def generate(prompts: list[list[int]], new_tokens: int) -> list[int]:
        results = generator.generate_batch(
            [[vocabulary[token] for token in prompt] for prompt in prompts],
            max_length=new_tokens,
            end_token=[],
            include_prompt_in_result=False,
        )
        return [len(result.sequences_ids[0]) for result in results]

    return generate


PEERS = {
    "openvino-sdpa": partial(openvino, "SDPA"),
    "openvino-pa": partial(openvino, "PA"),
    "ctranslate2": ctranslate2,
}


def main() -> None:
    peer, folder, threads = sys.argv[1:]
    generate = PEERS[peer](folder, int(threads))
    for line in sys.stdin:
        prompts, new_tokens = json.loads(line)
        start = time.perf_counter()
        counts = generate(prompts, new_tokens)
        seconds = time.perf_counter() - start
        if counts != [new_tokens] * len(prompts):
            sys.exit(f"{peer} generated {counts} tokens, not {new_tokens} each")
        print(seconds, flush=True)


if __name__ == "__main__":
    main()
