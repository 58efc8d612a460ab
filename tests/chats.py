"""Small chat templates in each family's style, and a model that says what it is told to."""

import json
import threading
from contextlib import contextmanager
from types import SimpleNamespace

import tiny
import uvicorn
from real_triton import free_ports
from support import wait_until

import inferry
from inferry.engine.sampling import Sampler


def tool(name, required=(), **properties):
    parameters = {"type": "object", "properties": properties, "required": list(required)}
    return {"type": "function", "function": {"name": name, "parameters": parameters}}


_SMALL = {"type": "integer", "minimum": 0, "maximum": 99}
QUESTION = [{"role": "user", "content": "Is it warm in Oslo?"}]
TOOLS = [
    tool("weather", ["city"], city={"type": "string", "maxLength": 9}, metric={"type": "boolean"}),
    tool("add", "ab", a=_SMALL, b=_SMALL),
]
CALLS = [("weather", {"city": "Oslo", "metric": True}), ("add", {"a": 1, "b": 22})]
RECORD = {"type": "object", "properties": {"warm": {"type": "boolean"}}, "required": ["warm"]}

_NAME, _JSON = "{{ c.function.name }}", "{{ c.function.arguments | tojson }}"
_EACH = "{% for k, v in c.function.arguments.items() %}"
_COMMA = "{% if not loop.last %}, {% endif %}"
_OBJECT = '{"name": "' + _NAME + '", "arguments": ' + _JSON + "}"
_PYTHON = _NAME + "(" + _EACH + "{{ k }}={{ v | tojson }}" + _COMMA + "{% endfor %})" + _COMMA
_XML = _EACH + "<parameter={{ k }}>\n{{ v }}\n</parameter>\n{% endfor %}"
_GEMMA = "{{ '{' }}" + _EACH + '{{ k }}:<|"|>{{ v }}<|"|>{% endfor %}}'
# What stands before a message's calls, for each, and after them.
STYLES = {
    "Hermes": ("", f"<tool_call>\n{_OBJECT}\n</tool_call>", ""),
    "Qwen's XML": ("", f"<tool_call>\n<function={_NAME}>\n{_XML}</function>\n</tool_call>", ""),
    "Mistral": ("", f"[TOOL_CALLS]{_NAME}[CALL_ID]{{{{ c.id }}}}[ARGS]{_JSON}", ""),
    "Mistral Nemo": ("[TOOL_CALLS][", _OBJECT + _COMMA, "]"),
    "Mistral 7B": ("[TOOL_CALLS] [", _OBJECT + _COMMA, "]"),
    "Phi-4": ("<|tool_call|>[", _OBJECT + _COMMA, "]<|/tool_call|>"),
    "Granite 3": ("<|tool_call|>[", _OBJECT + _COMMA, "]"),
    "LFM2": ("<|tool_call_start|>[", _PYTHON, "]<|tool_call_end|>"),
    "Gemma 4": ("", f"<|tool_call>call:{_NAME}{_GEMMA}<tool_call|>", ""),
    "Harmony": ("", f" to=functions.{_NAME}<|channel|>commentary json<|message|>{_JSON}", ""),
    "Llama 3": ("", _OBJECT.replace('"arguments"', '"parameters"'), ""),
    "pythonic": ("[", _PYTHON, "]"),
}
MARKERS = [
    *("[TOOL_CALLS]", "[ARGS]", "<|tool_call|>", "<|tool_call_start|>", "<|tool_call_end|>"),
    *("<|tool_call>", "<tool_call|>", '<|"|>', "<|channel>", "<channel|>", "<|tool_response>"),
    *("<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|end|>"),
    *("<|call|>", "<|return|>"),
]
THINKING = "{% if enable_thinking is false %}<think></think>{% elif opens %}<think>{% endif %}"


def template(style, ending=""):
    before, each, after = STYLES[style]
    return (
        "{% if tools %}<tools>{{ tools | tojson }}{% endif %}"
        "{% for m in messages %}<{{ m.role }}>{{ m.reasoning_content }}{{ m.content }}"
        f"{{% if m.tool_calls %}}{before}{{% for c in m.tool_calls %}}{each}{{% endfor %}}{after}"
        "{% endif %}{{ eos_token }}{% endfor %}"
        "{% if add_generation_prompt %}<assistant>{{ reasoning_effort }}"
        f"{ending}{{% endif %}}"
    )


def calls_of(answer):
    return [(each.name, each.arguments) for each in answer.tool_calls]


def hermes(calls=CALLS):
    written = (json.dumps({"name": name, "arguments": given}) for name, given in calls)
    return "\n".join(f"<tool_call>\n{each}\n</tool_call>" for each in written)


def save(folder, source, specials=()):
    """A random model with room for tools in its context, and in its vocabulary for markers."""
    tiny.save(tiny.model(max_position_embeddings=4096, vocab_size=tiny.VOCABULARY + 24), folder)
    (folder / "chat_template.jinja").write_text(source)
    tokenizer = tiny.tokenizer().from_pretrained(folder)
    tokenizer.add_tokens(list(specials), special_tokens=True)
    tokenizer.save_pretrained(folder)
    return folder


class Script:
    """Makes the next answers lean towards a text. A grammar still has the last word."""

    def __init__(self, monkeypatch, generator):
        self._tokenizer, self._tokens = generator._model.tokenizer, []
        self.prompt = None  # the last that the model was given
        start = Sampler.__init__

        def begin(sampler, *arguments):
            start(sampler, *arguments)
            sampler.adjusts, sampler.adjust = True, self._adjust

        monkeypatch.setattr(Sampler, "__init__", begin)

    def __call__(self, text):
        self._tokens = self._tokenizer.encode(text, add_specials=False)

    def _adjust(self, logits, tokens, num_prompt_tokens):
        self.prompt = self._tokenizer.decode(tokens[:num_prompt_tokens])
        rest = self._tokens[len(tokens) - num_prompt_tokens :]
        logits[rest[0] if rest else 0] += 1000


@contextmanager
def serving_here(**models):
    """In this process, where a script can reach the model."""
    [port] = free_ports(1)
    config = uvicorn.Config(inferry.Server(models).asgi, port=port, log_config=None, loop="asyncio")
    server = uvicorn.Server(config)
    thread = threading.Thread(target=server.run)
    thread.start()
    try:
        wait_until(lambda: server.started)
        yield SimpleNamespace(url=f"http://127.0.0.1:{port}")
    finally:
        server.should_exit = True
        thread.join()
