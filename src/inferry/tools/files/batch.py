"""OpenAI's batch format. Its requests go through the server's own routes, in this process."""

import asyncio
from functools import partial

import msgspec

from inferry.core.bodies import Json
from inferry.core.errors import InvalidRequestError, UnavailableError, quote
from inferry.core.manager import ModelManager
from inferry.core.model import Capability, Model
from inferry.protocols.openai import routes
from inferry.server.app import App
from inferry.tools.files.row import Row
from inferry.tools.files.tasks import RowTask
from inferry.transport.asgi import call_in_background

_RETRY_SECONDS = 0.05


def batch_task(model: Capability, name: str) -> RowTask:
    """The model answers every request, whichever one its body names."""
    models = ModelManager([Model(name, model)])
    app = App(models)
    paths = dict.fromkeys(each.path for each in routes.api(models).endpoints)

    async def answer(rows: list[Row]) -> list[Json]:
        [row] = rows
        path, body = row.fields["url"], {**(row.request or {}), "model": name}
        path = path if path in paths else f"/v1{path}"  # as Azure writes it
        if path not in paths:
            known = ", ".join(each for each in paths if each.startswith("/v1"))
            raise InvalidRequestError(f"The url {quote(row.fields['url'])} is none of {known}.")
        if body.get("stream"):
            raise InvalidRequestError("A batch's answers come whole. Leave out stream.")
        post = partial(call_in_background, app, "POST", path, msgspec.json.encode(body))
        while (reply := await post()).status == 429:
            await asyncio.sleep(_RETRY_SECONDS)
        fields: Json = {"status_code": reply.status, "body": msgspec.Raw(reply.body)}
        if reply.status != 200:
            message = msgspec.json.decode(reply.body)["error"]["message"]
            if reply.status == 503:
                raise UnavailableError(message)
            fields["error"] = f"{row.place}: {message}"
        return [fields]

    return RowTask({}, answer)


class BatchWriter:
    """As OpenAI does, it gives a route's refusal as a response, and a bad line as an error."""

    def opening(self) -> bytes:
        return b""

    def line(self, number: int, row: Row, answer: Json) -> bytes:
        response = error = None
        if "body" in answer:
            status, body = answer["status_code"], answer["body"]
            response = {"status_code": status, "request_id": f"req_{number}", "body": body}
        else:
            error = {"code": "invalid_request", "message": answer["error"], "line": row.line}
        ids = {"id": f"batch_req_{number}", "custom_id": row.fields.get("custom_id")}
        return msgspec.json.encode({**ids, "response": response, "error": error}) + b"\n"
