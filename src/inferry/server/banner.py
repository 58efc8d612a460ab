"""What `inferry serve` prints once it is ready."""

import json
import shlex
import urllib.parse

from inferry.core.errors import printable
from inferry.core.model import Model, State
from inferry.core.registry import Registry
from inferry.engine import _native
from inferry.protocols.kserve.routes import KServeProtocol
from inferry.protocols.openai import routes as openai


def banner(models: Registry, urls: dict[str, str], *, has_key: bool) -> str:
    lines = [f"{model.name}: {_summary(model)}" for model in models]
    if any(map(_could_be_faster, models)):
        lines.append("For more speed, add --precision int8. For one stream, int4 is faster still.")
    lines += [f"{name} at {url}" for name, url in urls.items() if name != "HTTP"]
    if "HTTP" in urls:
        lines.append(f"Console at {urls['HTTP']}/")
        loaded = (model for model in models if model.capabilities or model.facts)
        lines += [f"Ready at {urls['HTTP']}. Try:", f"  {_curl(urls['HTTP'], next(loaded, None))}"]
        lines[-1] += ' -H "Authorization: Bearer $INFERRY_API_KEY"' * has_key
    else:
        lines.append("Ready.")
    return printable("\n".join(lines))


def _summary(model: Model) -> str:
    if model.state is State.UNLOADED:
        return "loads on demand"
    facts = {name: value for name, value in model.describe().items() if name not in model.facts}
    if "slow_path" in facts:
        return (
            "SLOW PATH, in transformers: {precision} on {instruction_set}, context of "
            "{context_tokens} tokens. Here {slow_path}."
        ).format_map(facts)
    if "cache_tokens" in facts and "instruction_set" in facts:
        facts["precision"] = facts.get("quantization", facts["precision"])
        speculate = facts["speculate"]
        drafts = "" if speculate in ("lookup", "off") else f", drafts by {speculate}"
        return (
            "{precision} on {instruction_set}, {threads} thread(s), "
            "context of {context_tokens} tokens, cache of {cache_tokens}"
        ).format_map(facts) + drafts
    shown = (f"{name} {value}" for name, value in facts.items() if name != "weight_bytes")
    return ", ".join(shown) or model.state.value


def _could_be_faster(model: Model) -> bool:
    facts = model.describe()
    is_on_cpu = facts.get("instruction_set") in _native.instruction_sets()
    return is_on_cpu and facts["precision"] in ("bf16", "fp32") and "quantization" not in facts


def _curl(url: str, model: Model | None) -> str:
    example: tuple[str, object] = "/v2/repository/index", {}
    if model:
        predict = f"/predict/{model.name}", "an item"
        example = openai.example(model) or KServeProtocol.example(model) or predict
    route, body = example
    words = ["curl", url + urllib.parse.quote(route)]
    if body is not None:
        words += ["-H", "Content-Type: application/json", "-d", json.dumps(body)]
    return shlex.join(words)
