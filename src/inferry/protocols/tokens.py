"""`/tokenize` and `/detokenize`. vLLM, llama.cpp and TEI each have their own fields for them."""

from inferry.core.bodies import Json
from inferry.protocols.endpoints import Api, Endpoint
from inferry.protocols.openai.chat import ChatRequest
from inferry.protocols.openai.errors import error_json
from inferry.protocols.text_fields import ModelRequest, check_count, spell
from inferry.tasks.generation import TextGeneration
from inferry.tasks.text_task import TextTask
from inferry.tasks.tokenizer import check_ids, check_unicode


class TokenizePrompt(ModelRequest, kw_only=True):
    """vLLM's."""

    prompt: str
    add_special_tokens: bool = True
    return_token_strs: bool = False


class TokenizeContent(ModelRequest, kw_only=True):
    """llama.cpp's."""

    unsupported = {"parse_special": (True,)}

    content: str
    add_special: bool = False
    with_pieces: bool = False


class TokenizeInputs(ModelRequest, kw_only=True):
    """TEI's."""

    inputs: str | list[str]
    add_special_tokens: bool = True


class Detokenize(ModelRequest, kw_only=True):
    tokens: list[int]


def _of_prompt(request: TokenizePrompt, task: TextTask, _: str) -> Json:
    tokens = task.tokenize(request.prompt, "prompt", add_specials=request.add_special_tokens)
    texts = [spell(task.tokenizer, x) for x in tokens] if request.return_token_strs else None
    return {**_counted(tokens, task), "token_strs": texts}


def _of_messages(request: ChatRequest, model: TextGeneration, _: str) -> Json:
    text = model.render(request.conversation())
    return _counted(model.tokenize(text, "messages", add_specials=False), model)


def _counted(tokens: list[int], task: TextTask) -> Json:
    return {"count": len(tokens), "max_model_len": task.context, "tokens": tokens}


def _of_content(request: TokenizeContent, task: TextTask, _: str) -> Json:
    def entry(token: int) -> Json:
        piece = task.tokenizer.piece(token)
        text = piece.decode(errors="replace")
        return {"id": token, "piece": text if text.encode() == piece else list(piece)}

    tokens = task.tokenize(request.content, "content", add_specials=request.add_special)
    return {"tokens": list(map(entry, tokens)) if request.with_pieces else tokens}


def _of_inputs(request: TokenizeInputs, task: TextTask, _: str) -> list[list[Json]]:
    def entry(text: str, token: int, start: int, stop: int) -> Json:
        if tokenizer.is_special(token) and start == stop:
            return {
                "id": token,
                "text": spell(tokenizer, token),
                "special": True,
                "start": None,
                "stop": None,
            }
        return {
            "id": token,
            "text": text[start:stop],
            "special": False,
            "start": start,
            "stop": stop,
        }

    tokenizer, specials = task.tokenizer, request.add_special_tokens
    texts = [request.inputs] if isinstance(request.inputs, str) else request.inputs
    check_count(len(texts), "texts", "inputs")
    task.check_characters(sum(map(len, texts)), "inputs")
    spans = (tokenizer.spans(check_unicode(x, "inputs"), add_specials=specials) for x in texts)
    return [[entry(text, *span) for span in own] for text, own in zip(texts, spans, strict=True)]


def _detokenize(request: Detokenize, task: TextTask, _: str) -> Json:
    task.check_characters(len(request.tokens), "tokens")
    text = task.tokenizer.decode(check_ids(request.tokens, task.vocabulary, "tokens"))
    return {"prompt": text, "content": text}  # for vLLM's clients, and for llama.cpp's


_SUMMARY = "Cut text into tokens"
API = Api(
    "Tokens",
    [
        Endpoint("/tokenize", _SUMMARY, TokenizePrompt, TextTask, _of_prompt),
        Endpoint("/tokenize", _SUMMARY, ChatRequest, TextGeneration, _of_messages),
        Endpoint("/tokenize", _SUMMARY, TokenizeContent, TextTask, _of_content),
        Endpoint("/tokenize", _SUMMARY, TokenizeInputs, TextTask, _of_inputs),
        Endpoint("/detokenize", "Join tokens into text", Detokenize, TextTask, _detokenize),
    ],
    error_json,
)
