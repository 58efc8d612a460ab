"""Holds one peer's model, in the peers' environment, and times it on request.

    worker.py PEER[:ARGUMENT...] MODEL THREADS

Each line of input is `[prompts, new_tokens]` in JSON, and is answered with the seconds taken.
"""

import json
import os
import re
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

for switch in ("OPENVINO_TELEMETRY_OPTOUT", "ORT_DISABLE_TELEMETRY", "HF_HUB_DISABLE_TELEMETRY"):
    os.environ[switch] = "1"

# Generates greedily with no early stop, and returns the number of new tokens for each prompt. An
# embedding has none.
Generate = Callable[[list[list[int]], int], list[int]]


def openvino(bits: str, attention: str, folder: str, threads: int) -> Generate:
    import numpy as np
    import openvino as ov
    import openvino_genai as genai

    pipeline = genai.LLMPipeline(
        f"{folder}/openvino-{bits}",
        "CPU",
        ATTENTION_BACKEND=attention,
        INFERENCE_NUM_THREADS=threads,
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


def ctranslate2_translator(folder: str, threads: int) -> Generate:
    import ctranslate2

    translator = ctranslate2.Translator(
        f"{folder}/ctranslate2", compute_type="int8", intra_threads=threads
    )
    vocabulary = json.loads(Path(folder, "ctranslate2/shared_vocabulary.json").read_bytes())

    def generate(prompts: list[list[int]], new_tokens: int) -> list[int]:
        results = translator.translate_batch(
            [[vocabulary[token] for token in prompt] for prompt in prompts],
            beam_size=1,
            min_decoding_length=new_tokens,
            max_decoding_length=new_tokens,
        )
        return [len(result.hypotheses[0]) for result in results]

    return generate


def in_batches(size: str, embed: Callable[[list[list[int]]], Any]) -> Generate:
    def generate(prompts: list[list[int]], _: int) -> list[int]:
        starts = range(0, len(prompts), int(size))
        return [0 for start in starts for _ in embed(prompts[start : start + int(size)])]

    return generate


def onnxruntime_embedding(batch: str, name: str, threads: int) -> Generate:
    import numpy as np
    import onnxruntime
    from huggingface_hub import hf_hub_download

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    file = name if name.endswith(".onnx") else hf_hub_download(name, "onnx/model_quantized.onnx")
    session = onnxruntime.InferenceSession(file, options)

    def embed(prompts: list[list[int]]) -> Any:
        ids = np.array(prompts, np.int64)
        inputs = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": ids * 0}
        means = session.run(None, {x.name: inputs[x.name] for x in session.get_inputs()})[0].mean(
            axis=1
        )
        return means / np.linalg.norm(means, axis=1, keepdims=True)

    return in_batches(batch, embed)


def pretrained(kind: Any, dtype: str, device: str, name: str, threads: int) -> Any:
    import torch

    torch.set_num_threads(threads)
    return kind.from_pretrained(name, dtype=getattr(torch, dtype)).to(device)


def transformers_embedding(batch: str, *loading: Any) -> Generate:
    import torch
    import transformers

    model = pretrained(transformers.AutoModel, *loading)

    @torch.inference_mode()
    def embed(prompts: list[list[int]]) -> Any:
        states = model(torch.tensor(prompts, device=model.device)).last_hidden_state
        return torch.nn.functional.normalize(states.mean(1).float()).cpu().numpy()

    return in_batches(batch, embed)


def transformers_generation(dtype: str, device: str, name: str, threads: int) -> Generate:
    import torch
    import transformers

    has_encoder = transformers.AutoConfig.from_pretrained(name).is_encoder_decoder
    kind = transformers.AutoModelForSeq2SeqLM if has_encoder else transformers.AutoModelForCausalLM
    model = pretrained(kind, dtype, device, name, threads)
    greedy = {"do_sample": False, "num_beams": 1, "no_repeat_ngram_size": 0}

    def generate(prompts: list[list[int]], new_tokens: int) -> list[int]:
        ids = torch.tensor(prompts, device=device)
        rows = model.generate(
            ids,
            attention_mask=torch.ones_like(ids),
            min_new_tokens=new_tokens,
            max_new_tokens=new_tokens,
            **greedy,
        )
        return [len(row) - (1 if has_encoder else ids.shape[1]) for row in rows.tolist()]

    return generate


def transformers_stepping(dtype: str, device: str, name: str, threads: int) -> Generate:
    import torch
    import transformers

    model = pretrained(transformers.AutoModel, dtype, device, name, threads)

    @torch.inference_mode()
    def generate(prompts: list[list[int]], passes: int) -> list[int]:
        ids = torch.tensor(prompts, device=device)
        output = model(ids, decoder_input_ids=ids, use_cache=True)
        kept = {
            "encoder_outputs": (output.encoder_last_hidden_state,),
            "cache": output.cache,
        }
        for step in range(passes - 1):
            output = model(decoder_input_ids=ids[:, step, None], use_cache=True, **kept)
        states = output.last_hidden_state.cpu()  # which waits for a GPU to finish
        return [output.cache.get_seq_length() - ids.shape[1] + 1] * len(states)

    return generate


PEERS = {
    "openvino": openvino,
    "ctranslate2": ctranslate2,
    "ctranslate2-translator": ctranslate2_translator,
    "onnxruntime-embedding": onnxruntime_embedding,
    "transformers-embedding": transformers_embedding,
    "transformers-generation": transformers_generation,
    "transformers-stepping": transformers_stepping,
}


def main() -> None:
    peer, model, threads = sys.argv[1:]
    name, *arguments = re.split(r"(?<!cuda):", peer)
    generate = PEERS[name](*arguments, model, int(threads))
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
