"""Every way of asking a model something, each of which checks its answer."""

import base64
import json
from collections.abc import AsyncIterator, Awaitable, Callable
from functools import lru_cache
from random import Random
from typing import Any

import grpc
import numpy as np
from pictures import address
from tritonclient.grpc import service_pb2, service_pb2_grpc

from inferry.core.data_urls import data_address
from inferry.protocols.tfserving_grpc.methods import PREDICT
from inferry.protocols.tfserving_grpc.tensors import write_tensor
from inferry.repository.tfserving.protos import message_class
from inferry.tools.bench.client import Address, ClientConnection, RefusedError
from soak.chats import CHAT_APIS
from soak.models import BATCH, SAMPLING, Answers
from soak.rollouts import SHADOWS
from soak.server import PATIENCE, Server

_STATUSES = {"NOT_FOUND": 404, "INTERNAL": 500, "UNAVAILABLE": 503}


class WrongAnswerError(Exception):
    pass


class AnsweredError(Exception):
    """The server answered with an error. Within a stream, it has no status."""

    def __init__(self, message: object, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status


def open_channel(server: Server) -> grpc.aio.Channel:
    return grpc.aio.insecure_channel(server.grpc, [("grpc.enable_http_proxy", 0)])


@lru_cache(maxsize=1)
def _stubs(channel: grpc.aio.Channel) -> tuple[Any, Any]:
    """Made for each client, they would take so long that a flood's sender could never catch up."""
    return service_pb2_grpc.GRPCInferenceServiceStub(channel), channel.unary_unary(PREDICT)


def expect(got: Any, wanted: Any, tolerance: float = 0) -> None:
    if np.shape(got) != np.shape(wanted) or not (
        np.allclose(got, wanted, 0, tolerance) if tolerance else np.array_equal(got, wanted)
    ):
        raise WrongAnswerError(f"{got!r:.80} in place of {wanted!r:.80}")


def tensor_message(model: str, name: str, datatype: str, array: np.ndarray) -> Any:
    message = service_pb2.ModelInferRequest(model_name=model, raw_input_contents=[array.tobytes()])
    message.inputs.add(name=name, datatype=datatype, shape=array.shape)
    return message


def text_message(model: str, prompt: str, *, streams: bool) -> Any:
    message = tensor_message(model, "stream", "BOOL", np.array([streams]))
    for name, text in (("text_input", prompt), ("sampling_parameters", json.dumps(SAMPLING))):
        message.inputs.add(name=name, datatype="BYTES", shape=[1])
        message.raw_input_contents.append(len(text.encode()).to_bytes(4, "little") + text.encode())
    return message


def tensor_request(address: Address, model: str, x: np.ndarray) -> bytes:
    tensor = {"name": "x", "datatype": "FP32", "shape": x.shape}
    tensor["parameters"] = {"binary_data_size": x.nbytes}
    head = json.dumps({"inputs": [tensor], "parameters": {"binary_data_output": True}}).encode()
    return address.request(f"/v2/models/{model}/infer", head + x.tobytes(), len(head))


class Client:
    """Keeps its connection, so a second answer to one request would be a wrong one to the next.

    A `heavy` client always sends a full batch.
    """

    def __init__(
        self, server: Server, channel: Any, answers: Answers, rng: Random, *, heavy: bool = False
    ) -> None:
        self._connection = ClientConnection(server.http, 2 * PATIENCE)
        self._stub, self._predict = _stubs(channel)
        self._answers, self._rng, self._is_heavy = answers, rng, heavy
        self.close = self._connection.close

    async def complete(self, model: str) -> None:
        prompt, wanted = self._rng.choice(self._answers.completions)
        body = await self._post("/v1/completions", model=model, prompt=prompt, **SAMPLING)
        expect(json.loads(body)["choices"][0]["text"], wanted)

    async def complete_in_pieces(self, model: str) -> None:
        prompt, wanted = self._rng.choice(self._answers.completions)
        fields = {"model": model, "prompt": prompt, "stream": True, **SAMPLING}
        body = await self._post("/v1/completions", **fields)
        choices = [event["choices"][0] for event in _events(body)]
        expect("".join(choice["text"] for choice in choices), wanted)
        expect([c["finish_reason"] for c in choices if c["finish_reason"]], ["length"])
        expect(body.count(b"data: [DONE]"), 1)

    async def generate_in_pieces(self, model: str) -> None:
        prompt, wanted = self._rng.choice(self._answers.completions)
        path = f"/v2/models/{model}/generate_stream"
        events = _events(await self._post(path, text_input=prompt, **SAMPLING))
        expect("".join(event["text_output"] for event in events), wanted)

    async def generate_over_grpc(self, model: str) -> None:
        prompt, wanted = self._rng.choice(self._answers.completions)
        response = await _answered(
            self._stub.ModelInfer(text_message(model, prompt, streams=False))
        )
        expect(response.raw_output_contents[0][4:].decode(), wanted)

    async def generate_on_a_stream(self, model: str) -> None:
        prompt, wanted = self._rng.choice(self._answers.completions)
        (pieces,) = await self._stream([text_message(model, prompt, streams=True)])
        expect(b"".join(piece[4:] for piece in pieces).decode(), wanted)

    async def chat(self, model: str) -> None:
        api, streams = self._rng.choice(CHAT_APIS), self._rng.random() < 0.5
        chat = self._rng.choice(self._answers.chats[model.partition("_")[2]])
        fields = {"model": model + chat.suffix, "stream": streams, **api.fields(chat)}
        body = await self._post(api.path, **fields)
        if streams:
            events = _events(body)
            expect("".join(map(api.piece, events)), chat.answer)
            expect([*map(api.is_last, events)], [False] * (len(events) - 1) + [True])
        else:
            expect(api.whole(json.loads(body)), chat.answer)

    async def classify(self, model: str) -> None:
        files, wanted = zip(*self._some(self._answers.labels), strict=True)
        body = await self._post("/v1/classify", model=model, input=[*map(address, files)])
        got = [
            [(x["label"], x["score"]) for x in row["labels"]] for row in json.loads(body)["data"]
        ]
        expect(got, wanted)

    async def transcribe(self, model: str) -> None:
        file, wanted = self._rng.choice(self._answers.transcripts)
        fields = {"model": model, "file": data_address(file), "temperature": 0}
        expect(json.loads(await self._post("/v1/audio/transcriptions", **fields))["text"], wanted)

    async def embed(self, model: str) -> None:
        texts, wanted = zip(*self._some(self._answers.vectors), strict=True)
        body = await self._post(
            "/v1/embeddings", model=model, input=texts, encoding_format="base64"
        )
        vectors = [base64.b64decode(each["embedding"]) for each in json.loads(body)["data"]]
        expect([np.frombuffer(each, np.float32) for each in vectors], wanted)

    async def infer(self, model: str) -> None:
        x, check = self._rows(model)
        body = await self._send(tensor_request(self._connection.address, model, x))
        check(body[-x.nbytes :])

    async def infer_in_json(self, model: str) -> None:
        x, check = self._rows(model)
        tensor = {"name": "x", "datatype": "FP32", "shape": x.shape, "data": x.tolist()}
        body = await self._post(f"/v2/models/{model}/infer", inputs=[tensor])
        check(np.array(json.loads(body)["outputs"][0]["data"], np.float32).tobytes())

    async def infer_over_grpc(self, model: str) -> None:
        x, check = self._rows(model)
        response = await _answered(self._stub.ModelInfer(tensor_message(model, "x", "FP32", x)))
        check(response.raw_output_contents[0])

    async def infer_as_tf_serving(self, model: str) -> None:
        x, check = self._rows(model)
        request = message_class("PredictRequest")(model_spec={"name": model})
        write_tensor(x, request.inputs.add(name="x").contents)
        content = await _answered(self._predict(request.SerializeToString()))
        y = message_class("PredictResponse").FromString(content).outputs["y"]
        check(np.array(y.float_val, np.float32).tobytes())

    async def infer_on_some_version(self, model: str) -> None:
        x = np.full((self._rng.randint(1, BATCH), 4), self._rng.randrange(1, 10**6), np.float32)
        message = tensor_message(model, "x", "FP32", x)
        message.model_version = self._rng.choice(["", "", "stable"])
        response = await _answered(self._stub.ModelInfer(message))
        version = int(response.model_version)
        expect(version in SHADOWS, False)
        expect(np.frombuffer(response.raw_output_contents[0], np.float32), version * x.ravel())

    async def score_rows(self, model: str) -> None:
        rows, wanted = zip(*self._some(self._answers.records), strict=True)
        body = await self._post(f"/v1/models/{model}:predict", instances=rows)
        expect([each["predict_proba"] for each in json.loads(body)["predictions"]], wanted, 1e-6)

    async def infer_on_a_stream(self, model: str) -> None:
        asked = [self._rows(model) for _ in range(3)]
        responses = await self._stream([tensor_message(model, "x", "FP32", x) for x, _ in asked])
        for (_, check), pieces in zip(asked, responses, strict=True):
            check(b"".join(pieces))

    async def count_in_pieces(self, model: str) -> None:
        n = self._rng.randint(1, 20)
        events = _events(await self._post(f"/v2/models/{model}/generate_stream", x=n))
        expect([event["i"] for event in events], range(n))

    async def count_on_a_stream(self, model: str) -> None:
        ends = np.array([[self._rng.randint(1, 20)] for _ in range(3)], np.int32)
        responses = await self._stream([tensor_message(model, "x", "INT32", n) for n in ends])
        for (n,), pieces in zip(ends, responses, strict=True):
            expect(np.frombuffer(b"".join(pieces), np.int32), range(n))

    async def predict(self, model: str) -> None:
        number = self._rng.randrange(1, 10**9)
        request = self._connection.address.request(f"/predict/{model}", b"%d" % number)
        expect(json.loads(await self._send(request)), 2 * number)

    def _some(self, choices: list[Any]) -> list[Any]:
        """Now and then more than a batch, which the server has to split."""
        count = BATCH if self._is_heavy else self._rng.choice([1, 1, 1, 1, 2, 3, BATCH + 3])
        return self._rng.choices(choices, k=count)

    def _rows(self, model: str) -> tuple[np.ndarray, Callable[[bytes], None]]:
        x, y = map(np.stack, zip(*self._some(self._answers.rows), strict=True))
        wanted = {"onnx": y, "python": 2 * x, "ensemble": 2 * y}[model.partition("_")[2]]
        return x, lambda got: expect(np.frombuffer(got, np.float32), wanted.ravel(), 1e-3)

    async def _post(self, path: str, **fields: object) -> bytes:
        return await self._send(self._connection.address.request(path, json.dumps(fields).encode()))

    async def _send(self, request: bytes) -> bytes:
        try:
            return (await self._connection.send(request)).body
        except RefusedError as error:
            if str(error).startswith("No answer"):
                raise
            raise AnsweredError(error, error.status) from None

    async def _stream(self, messages: list[Any]) -> list[list[bytes]]:
        """The first output of each response to each. Each must get exactly one that is final."""

        async def numbered() -> AsyncIterator[Any]:
            for number, message in enumerate(messages):
                message.id = str(number)
                message.parameters["triton_enable_empty_final_response"].bool_param = True
                yield message

        pieces: list[list[bytes]] = [[] for _ in messages]
        ended, errors = [], []
        call = self._stub.ModelStreamInfer(numbered())
        try:
            async for each in call:
                response, number = each.infer_response, int(each.infer_response.id)
                expect(number in ended, False)
                pieces[number] += response.raw_output_contents[:1]
                errors += filter(None, [each.error_message])
                ended += [number] * response.parameters["triton_final_response"].bool_param
        finally:
            call.cancel()
        expect(sorted(ended), range(len(messages)))
        if errors:
            raise AnsweredError(errors[0])
        return pieces


async def _answered(call: Awaitable[Any]) -> Any:
    try:
        return await call
    except grpc.aio.AioRpcError as error:
        raise AnsweredError(error.details(), _STATUSES.get(error.code().name)) from None


def _events(body: bytes) -> list[Any]:
    """Server-sent, or as lines of JSON."""
    lines = [x.removeprefix(b"data: ") for x in body.split(b"\n") if not x.startswith(b"event: ")]
    events = [json.loads(line) for line in lines if line not in (b"", b"[DONE]")]
    if errors := [event["error"] for event in events if "error" in event]:
        expect(errors, [events[-1].get("error")])
        raise AnsweredError(errors[0])
    return events


Way = Callable[[Client, str], Awaitable[None]]

_TENSORS = [Client.infer, Client.infer_in_json, Client.infer_over_grpc, Client.infer_on_a_stream]
_TENSORS += [Client.infer_as_tf_serving]
WAYS: dict[str, list[Way]] = {
    "generator": [
        Client.complete,
        Client.complete_in_pieces,
        Client.generate_in_pieces,
        Client.generate_over_grpc,
        Client.generate_on_a_stream,
        *[Client.chat] * 3,
    ],
    "vision": [Client.chat],
    "adapted": [Client.chat],
    "classifier": [Client.classify],
    "transcriber": [Client.transcribe],
    "table": [Client.score_rows],
    "rollout": [Client.infer_on_some_version],
    "embedder": [Client.embed],
    "onnx": _TENSORS,
    "python": _TENSORS,
    "ensemble": _TENSORS,
    "decoupled": [Client.count_in_pieces, Client.count_on_a_stream],
    "function": [Client.predict],
}
