"""Inferry's own settings. They lie among a config's `parameters`, which Triton lets pass."""

import math
from dataclasses import dataclass, field

import numpy as np

from inferry.core.errors import quote
from inferry.core.tensors import DTYPES, Array
from inferry.repository.config import schema
from inferry.repository.config.report import Report
from inferry.repository.config.schema import Message

PREFIX = "inferry."


@dataclass
class Extensions:
    retry: bool = True
    worker_timeout: float = 3600.0
    pad: dict[str, Array] = field(default_factory=dict)  # the filler of each input
    trim: dict[str, str] = field(default_factory=dict)  # the input that each output follows


def read_extensions(config: Message, report: Report) -> Extensions:
    found = Extensions()
    for key, text in schema.parameters(config).items():
        name = key.removeprefix(PREFIX)
        try:
            if name == key:
                continue
            if name == "retry":
                found.retry = _boolean(text)
            elif name == "worker_timeout":
                found.worker_timeout = _seconds(text)
            elif name == "pad":
                found.pad = _fillers(config, text)
            elif name == "trim":  # it sorts after "pad"
                found.trim = _trims(config, text, found.pad)
            else:
                raise ValueError(
                    "there is no such setting. There are retry, worker_timeout, pad, trim"
                )
        except ValueError as error:
            report.error("parameters", f"The parameter {quote(key)} is wrong: {error}.")
    if found.pad:
        for index, output in enumerate(config.output):
            if -1 in output.dims and output.name not in found.trim:
                report.note(
                    f"output[{index}]",
                    f"If the size of {quote(output.name)} follows a padded input's, list it in "
                    f"{PREFIX}trim. Otherwise clients will see the padding.",
                )
    return found


def _boolean(text: str) -> bool:
    if text.lower() not in ("true", "false"):
        raise ValueError(f'write "true" or "false", not {quote(text)}')
    return text.lower() == "true"


def _seconds(text: str) -> float:
    if not text.replace(".", "", 1).isdecimal() or not 0 < float(text) < math.inf:
        raise ValueError(f"write a number of seconds above 0, not {quote(text)}")
    return float(text)


def _pairs(text: str, form: str) -> dict[str, str]:
    parts = [part.partition("=") for part in text.split(",") if part.strip()]
    if not parts or not all(equals for _, equals, _ in parts):
        raise ValueError(f"write {form}, with commas between several, not {quote(text)}")
    return {name.strip(): value.strip() for name, _, value in parts}


def _fillers(config: Message, text: str) -> dict[str, Array]:
    if not (config.max_batch_size and config.HasField("dynamic_batching")):
        raise ValueError("padding needs a max_batch_size above 0, and dynamic_batching")
    if config.model_transaction_policy.decoupled:
        raise ValueError("a decoupled model's requests aren't padded. Remove it")
    inputs = {each.name: each for each in config.input if not each.allow_ragged_batch}
    fillers = {}
    for name, value in _pairs(text, "INPUT=FILLER").items():
        if name not in inputs or -1 not in inputs[name].dims:
            raise ValueError(f"{quote(name)} must be an input with -1 in its dims, and not ragged")
        dtype = DTYPES.get(schema.datatype(inputs[name]), DTYPES["BYTES"])
        parse = {"O": str.encode, "b": _boolean, "i": int, "u": int}.get(dtype.kind, float)
        try:
            fillers[name] = np.array(parse(value), dtype)  # type: ignore[operator]
        except (OverflowError, ValueError):
            raise ValueError(f"fill {quote(name)} with a {dtype}, not {quote(value)}") from None
    return fillers


def _trims(config: Message, text: str, padded: dict[str, Array]) -> dict[str, str]:
    trims = _pairs(text, "OUTPUT=INPUT")
    outputs = {each.name for each in config.output if -1 in each.dims}
    for output, source in trims.items():
        if output not in outputs:
            raise ValueError(f"{quote(output)} must be an output with -1 in its dims")
        if source not in padded:
            raise ValueError(f"{quote(source)} must be listed in {PREFIX}pad")
    return trims
