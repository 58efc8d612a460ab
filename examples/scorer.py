"""A stand-in for a model, which takes 20 ms however large its batch is.

inferry serve examples/scorer.py:score
curl 127.0.0.1:8000/predict/score -d '"How many words are these?"'
"""

import time

import inferry


@inferry.batched(max_batch_size=32, timeout=5)
def score(texts: list[str]) -> list[dict[str, int]]:
    time.sleep(0.02)
    return [{"words": len(text.split()), "batch_size": len(texts)} for text in texts]
