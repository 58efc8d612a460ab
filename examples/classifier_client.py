"""Calls a served classifier with a key and a timeout, and tries again while the server is busy.

python examples/classifier_client.py http://127.0.0.1:8000 "A lovely crossing." "Late and cold."
"""

import os
import sys
import time

import httpx

BUSY = (429, 503)


def classify(client: httpx.Client, texts: list[str]) -> list[dict]:
    """Returns the best label of each text, with its score."""
    for pause in (0, 0.5, 2, 8):
        time.sleep(pause)
        response = client.post("/v1/classify", json={"model": "sentiment", "input": texts})
        if response.status_code not in BUSY:
            break
    response.raise_for_status()
    return [entry["labels"][0] for entry in response.json()["data"]]


def main(url: str, *texts: str) -> None:
    headers = {"Authorization": f"Bearer {os.environ['INFERRY_API_KEY']}"}
    with httpx.Client(base_url=url, headers=headers, timeout=30) as client:
        for text, best in zip(texts, classify(client, list(texts)), strict=True):
            print(f"{text} {best['label']} {best['score']:.3f}")


if __name__ == "__main__":
    main(*sys.argv[1:])
