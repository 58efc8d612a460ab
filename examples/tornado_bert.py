"""A BERT classifier behind Tornado.

python examples/tornado_bert.py 8000
curl 127.0.0.1:8000/classify -d '{"texts": ["What a lovely crossing."]}'
"""

import asyncio
import json
import sys

import torch
import tornado.web
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from inferry.compat.service_streamer import ThreadedStreamer

NAME = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"


class Sentiment:
    def __init__(self) -> None:
        self.tokenizer = AutoTokenizer.from_pretrained(NAME)
        self.network = AutoModelForSequenceClassification.from_pretrained(NAME)

    @torch.inference_mode()
    def predict(self, texts: list[str]) -> list[dict[str, object]]:
        inputs = self.tokenizer(texts, padding=True, return_tensors="pt")
        classes = self.network(**inputs).logits.argmax(-1).tolist()
        labels = self.network.config.id2label
        return [{"label": labels[each], "batch_size": len(texts)} for each in classes]


model = Sentiment()
streamer = ThreadedStreamer(model.predict, batch_size=64, max_latency=2)


class Classify(tornado.web.RequestHandler):
    async def post(self) -> None:
        texts = json.loads(self.request.body)["texts"]
        self.write({"results": await streamer.apredict(texts)})


async def main(port: int) -> None:
    tornado.web.Application([("/classify", Classify)]).listen(port, "127.0.0.1")
    await asyncio.Event().wait()


if __name__ == "__main__":
    asyncio.run(main(int(sys.argv[1]) if sys.argv[1:] else 8000))
