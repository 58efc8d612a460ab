"""Sizes and durations as people write and read them."""

import math
import re

from inferry.core.errors import quote

_NUMBER = r"(\d{1,15}(?:\.\d{0,15})?|\.\d{1,15})"
_SIZE = re.compile(rf"{_NUMBER} ?(?:([kmgt])(i?))?b?")
_PERIOD = re.compile(rf"{_NUMBER} ?(ns|us|µs|ms|s|m|h|d) ?")
_SECONDS = {"ns": 1e-9, "us": 1e-6, "µs": 1e-6, "ms": 1e-3, "s": 1, "m": 60, "h": 3600, "d": 86400}


def read_size(text: str) -> int:
    """In bytes. 1GB is a billion, and 1GiB is 2^30."""
    if not (found := _SIZE.fullmatch(text.strip().lower())):
        raise ValueError(f"{quote(text)} is no size. Write one such as 512MiB or 6GB.")
    number, prefix, is_binary = found.groups("")
    return int(float(number) * (1024 if is_binary else 1000) ** " kmgt".index(prefix or " "))


def read_duration(given: object) -> float:
    """In seconds. As in Ollama, a bare number is seconds too, and a negative one is for ever."""
    text = str(given).strip().lower()
    unsigned = text.removeprefix("-")
    if type(given) in (int, float) and (seconds := float(text)) == seconds:
        return math.inf if seconds < 0 else seconds
    if re.fullmatch(_NUMBER, unsigned):
        seconds = float(unsigned)
    elif unsigned and not _PERIOD.sub("", unsigned[:100]) and len(unsigned) <= 100:
        seconds = sum(float(number) * _SECONDS[unit] for number, unit in _PERIOD.findall(unsigned))
    else:
        raise ValueError(f"{quote(given)} is no duration. Write one such as 30s, 5m or 1h30m.")
    return math.inf if seconds and text != unsigned else seconds


def show_size(count: float) -> str:
    return f"{count / 1e9:.1f} GB" if count >= 999.5e6 else f"{count / 1e6:.3g} MB"
