"""The limits on a JSON document's structure, which are applied before any of it is built.

Building it takes one call, during which no other request is answered, and two bytes of JSON can
become a hundred in memory. Depth has a limit too, or what is done with it could exhaust the stack.
"""

import numpy as np

from inferry.core import limits
from inferry.core.errors import InvalidRequestError, TooLargeError

_PIECE_BYTES = 1 << 18
_STEPS = np.zeros(256, np.int8)  # in depth
_STEPS[list(b"[{")], _STEPS[list(b"]}")] = 1, -1


def check_outline(text: bytes) -> None:
    is_short = len(text) <= limits.JSON_PARTS
    if is_short and text.count(b"[") + text.count(b"{") <= limits.JSON_DEPTH:
        return
    if b"\\" in text:  # so that every quotation mark that is left begins or ends a string
        text = text.replace(rb"\\", b"__").replace(rb"\"", b"__")
    depth = deepest = parts = 0
    is_in_string = False
    for start in range(0, len(text), _PIECE_BYTES):
        piece = np.frombuffer(text[start : start + _PIECE_BYTES], np.uint8)
        in_string = np.logical_xor.accumulate(piece == ord('"')) ^ is_in_string
        outside, is_in_string = piece[~in_string], in_string[-1]
        steps = _STEPS[outside]
        depths = depth + steps[steps != 0].cumsum()
        depth, deepest = depth + int(steps.sum()), max(deepest, depths.max(initial=0))
        parts += int(np.count_nonzero((steps > 0) | (outside == ord('"'))))
    if deepest > limits.JSON_DEPTH:
        raise InvalidRequestError(f"The JSON is nested over {limits.JSON_DEPTH} deep.")
    if parts > limits.JSON_PARTS:
        raise TooLargeError(
            f"The JSON has {parts} lists, objects and strings, and the limit is "
            f"{limits.JSON_PARTS}. Send many numbers as one flat list."
        )
