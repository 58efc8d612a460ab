"""How each chat API is asked, and where its answer's text is, whole or in a stream's pieces."""

import base64
from collections.abc import Callable
from typing import Any, NamedTuple

from pictures import address

from soak.small_models import CHAT_TOKENS, Chat

Json = dict[str, Any]


class ChatApi(NamedTuple):
    path: str
    fields: Callable[[Chat], Json]
    whole: Callable[[Json], str]
    piece: Callable[[Json], str]
    is_last: Callable[[Json], bool]


def _turn(chat: Chat, text_type: str, picture_part: Callable[[bytes], Json]) -> list[Json]:
    parts = [picture_part(chat.picture)] if chat.picture else []
    return [{"role": "user", "content": [*parts, {"type": text_type, "text": chat.question}]}]


def _openai(chat: Chat) -> Json:
    turn = _turn(chat, "text", lambda x: {"type": "image_url", "image_url": {"url": address(x)}})
    return {"messages": turn, "max_tokens": CHAT_TOKENS, "temperature": 0}


def _responses(chat: Chat) -> Json:
    """Stored responses would look like a leak until their store was full."""
    turn = _turn(chat, "input_text", lambda x: {"type": "input_image", "image_url": address(x)})
    return {"input": turn, "max_output_tokens": CHAT_TOKENS, "temperature": 0, "store": False}


def _anthropic(chat: Chat) -> Json:
    def block(picture: bytes) -> Json:
        source = {"type": "base64", "media_type": "image/png", "data": _base64(picture)}
        return {"type": "image", "source": source}

    return {"messages": _turn(chat, "text", block), "max_tokens": CHAT_TOKENS, "temperature": 0}


def _ollama(chat: Chat) -> Json:
    images = [_base64(chat.picture)] if chat.picture else []
    turn = [{"role": "user", "content": chat.question, "images": images}]
    return {"messages": turn, "options": {"num_predict": CHAT_TOKENS, "temperature": 0}}


def _base64(content: bytes) -> str:
    return base64.b64encode(content).decode()


CHAT_APIS = (
    ChatApi(
        "/v1/chat/completions",
        _openai,
        whole=lambda x: x["choices"][0]["message"]["content"],
        piece=lambda x: x["choices"][0]["delta"].get("content") or "",
        is_last=lambda x: bool(x["choices"][0]["finish_reason"]),
    ),
    ChatApi(
        "/v1/responses",
        _responses,
        whole=lambda x: "".join(part["text"] for item in x["output"] for part in item["content"]),
        piece=lambda x: x["delta"] if x["type"] == "response.output_text.delta" else "",
        is_last=lambda x: x["type"] in ("response.completed", "response.incomplete"),
    ),
    ChatApi(
        "/v1/messages",
        _anthropic,
        whole=lambda x: "".join(block["text"] for block in x["content"]),
        piece=lambda x: x.get("delta", {}).get("text", ""),
        is_last=lambda x: x["type"] == "message_stop",
    ),
    ChatApi(
        "/api/chat",
        _ollama,
        whole=lambda x: x["message"]["content"],
        piece=lambda x: x["message"]["content"],
        is_last=lambda x: x["done"],
    ),
)
