"""What a grammar costs: tokens a second beside the same streams without one, and the pause that
compiling causes in another stream."""

import argparse
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise

import inferry
from inferry.tasks.loading import capability_of

MODELS = ["HuggingFaceTB/SmolLM2-135M-Instruct", "ibm-granite/granite-4.0-350m"]
TOKENS = 128
PERSON = {
    "name": {"type": "string"},
    "age": {"type": "integer", "minimum": 0, "maximum": 120},
    "role": {"enum": ["captain", "engineer", "cook"]},
    "born": {"type": "string", "format": "date"},
    "skills": {"type": "array", "items": {"type": "string"}, "maxItems": 3},
}
# So many that no answer ends before its last token.
CREW = {
    "type": "array",
    "items": {"type": "object", "properties": PERSON, "required": [*PERSON]},
    "minItems": 99,
}
QUESTION = [{"role": "user", "content": "List the crew of a ferry as JSON, with their details."}]
SAMPLINGS = {"greedy": {"temperature": 0}, "sampled": {"temperature": 1, "top_p": 0.9}}


def rate(generator: inferry.Generator, streams: int, options: dict) -> float:
    start = time.perf_counter()
    answers = generator.chat(QUESTION, n=streams, max_tokens=TOKENS, **options)
    assert [len(each.token_ids) for each in answers] == [TOKENS] * streams
    return streams * TOKENS / (time.perf_counter() - start)


def longest_gap(generator: inferry.Generator, beside: dict | None) -> float:
    """Between the pieces of a stream, while another request with a new grammar begins."""
    pieces = generator.stream(QUESTION, max_tokens=2 * TOKENS, ignore_eos=True, temperature=0)
    next(pieces)
    with ThreadPoolExecutor() as threads:
        other = threads.submit(generator.generate, "A", max_tokens=1, json_schema=beside)
        times = [time.perf_counter(), *(time.perf_counter() for _ in pieces)]
        other.result()
    return max(after - before for before, after in pairwise(times))


def large_schema(number: int) -> dict:
    field = {"type": "string", "pattern": "^[a-z]{3,40}$"}
    fields = {f"p{number}_{i}": field for i in range(1000)}
    return {"type": "object", "properties": fields, "required": [*fields]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=MODELS)
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    rounds = range(arguments.rounds)
    for name in arguments.models:
        with inferry.Generator(name, precision="int8", speculate="off") as generator:
            capability_of(generator).prepare_grammars()  # as a server does when it loads a model
            rate(generator, 1, {"json_schema": CREW})
            for streams in (1, 16):
                for label, options in SAMPLINGS.items():
                    ways = options | {"ignore_eos": True}, options | {"json_schema": CREW}
                    pairs = [
                        [rate(generator, streams, x | {"seed": i}) for x in ways] for i in rounds
                    ]
                    plain = statistics.median(each for each, _ in pairs)
                    share = statistics.median(held / free for free, held in pairs)
                    figures = f"{plain:.0f} tokens/s, {share:.1%} with a grammar"
                    print(f"{name}, {streams} {label}: {figures}", flush=True)
            gaps = [[longest_gap(generator, x) for x in (None, large_schema(i))] for i in rounds]
            usual, compiling = (1000 * statistics.median(each) for each in zip(*gaps, strict=True))
            print(f"{name}, longest gap: {usual:.0f} ms, {compiling:.0f} ms beside a compilation")


if __name__ == "__main__":
    main()
