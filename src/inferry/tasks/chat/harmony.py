"""gpt-oss's Harmony, in which an answer is a run of messages, each with a header and a channel."""

from collections.abc import Mapping
from typing import Any

from inferry.core.bodies import Json

CHANNEL, MESSAGE, END = "<|channel|>", "<|message|>", "<|end|>"
START = "<|start|>assistant"  # of each message. The prompt ends with the first
RECIPIENT = " to="
FINAL_CHANNEL = f"{CHANNEL}final"

ANALYSIS = f"{CHANNEL}analysis{MESSAGE}"
PREAMBLE = f"{CHANNEL}commentary{MESSAGE}"  # text for the user, before a call
FINALS = tuple(
    FINAL_CHANNEL + kind + MESSAGE for kind in ("", " <|constrain|>json", " <|constrain|>JSON")
)
NO_ANALYSIS = ANALYSIS + END + START

# The model knows low, medium and high.
_NEAREST_EFFORTS = {"none": "low", "minimal": "low", "xhigh": "high", "max": "high"}


def with_known_effort(variables: Mapping[str, Any]) -> Json:
    is_off = variables.get("enable_thinking") is False
    effort = "none" if is_off else str(variables.get("reasoning_effort"))
    nearest = _NEAREST_EFFORTS.get(effort)
    return {**variables, "reasoning_effort": nearest} if nearest else dict(variables)
