"""Clients that vanish: in the middle of a body, of the wait, or of a stream."""

import asyncio
import json
import socket
import struct
from contextlib import suppress
from random import Random
from typing import Any

import h2.connection
import numpy as np
from pictures import address

from soak.chats import CHAT_APIS
from soak.models import SAMPLING, Answers
from soak.server import Server
from soak.ways import tensor_message, tensor_request, text_message

STAGES = ("mid-body", "mid-wait", "mid-stream")
_RESET_ON_CLOSE = struct.pack("ii", 1, 0)
_SIGNS_OF_A_STREAM = (b"data: ", b'"done":', b"triton_final_response")


async def leave(server: Server, answers: Answers, rng: Random) -> str:
    """Returns the stage at which it left."""
    stage, copy = rng.choice(STAGES), rng.choice(["calm", "rough"])
    streams, others = _requests(server, answers, rng, copy)
    port, request = rng.choice(streams if stage == "mid-stream" else streams + others)
    reader, writer = await asyncio.open_connection(server.http.host, port)
    try:
        writer.write(request[: -rng.randint(1, 12)] if stage == "mid-body" else request)
        if stage == "mid-stream":
            with suppress(asyncio.TimeoutError):  # an unloaded model has no stream to give
                await asyncio.wait_for(_first_piece(reader), 2)
        else:
            await asyncio.sleep(rng.uniform(0, 0.01))
        if rng.random() < 0.5:
            end = writer.get_extra_info("socket")
            end.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, _RESET_ON_CLOSE)
    finally:
        writer.close()
    return stage


async def _first_piece(reader: asyncio.StreamReader) -> None:
    while (data := await reader.read(1 << 16)) and not any(s in data for s in _SIGNS_OF_A_STREAM):
        pass


def _requests(
    server: Server, answers: Answers, rng: Random, copy: str
) -> tuple[list[tuple[int, bytes]], list[tuple[int, bytes]]]:
    """Ports and what to send there: for streams, and for the rest."""

    def post(path: str, **fields: object) -> tuple[int, bytes]:
        return server.http.port, server.http.request(path, json.dumps(fields).encode())

    def call(method: str, message: Any) -> tuple[int, bytes]:
        return int(server.grpc.rpartition(":")[2]), _grpc_call(server.grpc, method, message)

    generator, decoupled = f"{copy}_generator", f"{copy}_decoupled"
    tensors = f"{copy}_{rng.choice(['onnx', 'python', 'ensemble'])}"
    prompt, x = rng.choice(answers.completions)[0], rng.choice(answers.rows)[0][None]
    texts = [text for text, _ in rng.choices(answers.vectors, k=8)]
    kind, api = rng.choice(list(answers.chats)), rng.choice(CHAT_APIS)
    chat = rng.choice(answers.chats[kind])
    streams = [
        post(api.path, model=f"{copy}_{kind}{chat.suffix}", stream=True, **api.fields(chat)),
        post("/v1/completions", model=generator, prompt=prompt, stream=True, **SAMPLING),
        post(f"/v2/models/{generator}/generate_stream", text_input=prompt, **SAMPLING),
        post(f"/v2/models/{decoupled}/generate_stream", x=10**6),
        call("ModelStreamInfer", text_message(generator, prompt, streams=True)),
        call("ModelStreamInfer", tensor_message(decoupled, "x", "INT32", np.int32([10**6]))),
    ]
    others = [
        post("/v1/completions", model=generator, prompt=prompt, **SAMPLING),
        post("/v1/embeddings", model=f"{copy}_embedder", input=texts),
        post("/v1/classify", model=f"{copy}_classifier", input=address(answers.labels[0][0])),
        post(f"/v2/models/{copy}_rollout/generate", x=[1, 2, 3, 4]),
        (server.http.port, server.http.request(f"/predict/{copy}_function", b"1" * 15)),
        (server.http.port, tensor_request(server.http, tensors, x)),
        call("ModelInfer", tensor_message(tensors, "x", "FP32", x)),
    ]
    return streams, others


def _grpc_call(authority: str, method: str, message: Any) -> bytes:
    connection, content = h2.connection.H2Connection(), message.SerializeToString()
    connection.initiate_connection()
    headers = {":method": "POST", ":scheme": "http", ":authority": authority}
    headers[":path"] = f"/inference.GRPCInferenceService/{method}"
    connection.send_headers(1, [*headers.items(), ("content-type", "application/grpc")])
    connection.send_data(1, struct.pack(">?I", False, len(content)) + content, end_stream=True)
    return connection.data_to_send()
