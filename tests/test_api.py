"""What is public, and so must keep working.

`data/api.txt` has a line for each promise. No line may change or go. After an
addition, describe it in `docs/api.md`, and run: python tests/test_api.py
"""

import inspect
import pkgutil
import re
from dataclasses import fields
from enum import Enum
from importlib import import_module
from pathlib import Path

import pytest

import inferry
import inferry.compat
from inferry.batching.options import BatchOptions
from inferry.batching.stats import Stats
from inferry.cli import app
from inferry.compat import fastdeploy, service_streamer
from inferry.core.generation import ChatOptions, SamplingOptions, TokenLogprob
from inferry.tasks import encoders
from inferry.tasks.scores import Ranked
from inferry.tasks.speech.transcript import Segment

ROOT = Path(__file__).parents[1]
PINNED = ROOT / "tests/data/api.txt"
MANUAL = (ROOT / "docs/api.md").read_text("utf-8")

ADAPTERS = [
    f"inferry.compat.{each.name}"
    for each in pkgutil.iter_modules(inferry.compat.__path__)
    if not each.name.startswith("_")
]
# Users are handed these, and don't import them.
RETURNED = [Ranked, Segment, Stats, TokenLogprob]
RETURNED_BY_ADAPTERS = [
    fastdeploy.TensorInfo,
    service_streamer.Future,
    *(type(x) for name, x in vars(fastdeploy.RuntimeOption()).items() if name.endswith("_option")),
]
# Of these, the rest is for Inferry's own use.
ONLY = {"Server": ["asgi"], "TensorSpec": ["datatype", "name", "optional", "shape"]}
NOT_CONSTRUCTED = re.compile(
    r"Batched|Completion|EET\w+|Label|ModelFile|Options|Server|ToolCall|Transcript"
)


def signature(function):
    """Without annotations, which may be widened or spelled anew."""
    given = inspect.signature(function).parameters.values()
    plain = [each.replace(annotation=each.empty) for each in given if each.name != "self"]
    return str(inspect.Signature(plain)) + " async" * (
        inspect.iscoroutinefunction(function) or inspect.isasyncgenfunction(function)
    )


def members(kind):
    names = set()
    for base in kind.__mro__:
        if base.__module__.startswith("inferry"):
            names |= {*vars(base), *vars(base).get("__annotations__", ())}
            names |= {*re.findall(r"\bself\.(\w+)", inspect.getsource(base))}
    return sorted(name for name in names if re.fullmatch(r"[a-z]\w*|__call__|__enter__", name))


def describe(name, thing, *, is_constructed=True):
    if not inspect.isclass(thing):
        yield name + signature(thing)
    elif issubclass(thing, Enum):
        yield from (f"{name}.{member}" for member in thing.__members__)
    elif issubclass(thing, Exception):
        bases = (each.__name__ for each in thing.__mro__[1:] if each is not thing)
        known = [each for each in bases if each in ("InferryError", "TimeoutError", "ValueError")]
        yield f"{name}: {' '.join(['Exception', *known])}, status {thing.status}"
    else:
        is_constructed &= not NOT_CONSTRUCTED.fullmatch(thing.__name__)
        yield name + (signature(thing) if is_constructed else "")
        if issubclass(thing, tuple) and thing.__name__ not in ONLY:
            yield f"{name}: a tuple of {', '.join(thing._fields)}"
        for member in ONLY.get(thing.__name__) or members(thing):
            value = getattr(thing, member, None)
            is_method = inspect.isfunction(value) or inspect.ismethod(value)
            yield f"{name}.{member}{signature(value) if is_method else ''}"


def exported(modules, returned):
    for module in map(import_module, modules):
        for name in sorted(module.__all__):
            yield from describe(f"{module.__name__}.{name}", getattr(module, name))
    for kind in returned:
        yield from describe(f"returned.{kind.__name__}", kind, is_constructed=False)


def own_names():
    return exported(["inferry", "inferry.backends"], RETURNED)


def keywords():
    """What the signatures take as `**options` and `**settings`."""
    yield from (f"batched takes {each.name}" for each in fields(BatchOptions))
    for owner, known in (
        ("a generating call", SamplingOptions),
        ("a chat", ChatOptions),
        ("an encoder", encoders._Keywords),
        ("ZeroShot.classify", encoders._Choosing),
    ):
        yield from (f"{owner} takes {name}" for name in known.__annotations__)


def flags():
    for name, command in app.commands.items():
        for spelling in (each for option in command.params for each in option.opts):
            if spelling.startswith("-"):
                yield f"$ inferry {name} {spelling}"


def python_names():
    return [*own_names(), *keywords(), *exported(ADAPTERS, RETURNED_BY_ADAPTERS)]


def test_python_has_exactly_the_pinned_names_and_signatures():
    """An earlier signature stays pinned, and may only have gained arguments with defaults."""
    pinned = [line for line in PINNED.read_text().splitlines() if not line.startswith("$")]
    names = python_names()
    assert set(names) - set(pinned) == set()
    for earlier in set(pinned) - set(names):
        extended = re.escape(earlier.removesuffix(")")) + r"(, \w+=[^,]+)+\)"
        assert any(re.fullmatch(extended, name) for name in names), earlier


def test_no_flag_has_gone():
    pinned = {line for line in PINNED.read_text().splitlines() if line.startswith("$")}
    assert pinned
    assert pinned - set(flags()) == set()


def test_the_manual_has_every_name():
    names = {re.match(r"[\w.]+", line)[0].rpartition(".")[2] for line in own_names()}
    names |= {name for each in map(import_module, ADAPTERS) for name in each.__all__}
    assert names - {"__call__", "__enter__"} - set(re.findall(r"\w+", MANUAL)) == set()


def test_a_server_needs_only_its_models():
    assert callable(inferry.Server(models={}).asgi)


def test_the_root_shows_nothing_else():
    assert set(dir(inferry)) == {*inferry.__all__, "__version__"}
    with pytest.raises(AttributeError, match="no attribute 'Generater'"):
        _ = inferry.Generater


if __name__ == "__main__":
    lines = dict.fromkeys([*PINNED.read_text().splitlines(), *python_names(), *flags()])
    PINNED.write_text("".join(f"{line}\n" for line in lines))
