"""Limits on what a request may ask for. `docs/limits.md` lists them for users."""

BODY_BYTES = 16 << 20
BODY_SECONDS = 60
# Longer text is refused without being tokenized. A long context raises this in proportion.
PROMPT_CHARACTERS = 1 << 20
CHARACTERS_PER_CONTEXT_TOKEN = 16
CHOICES = 128
STOP_STRINGS = 16
STOP_CHARACTERS = 256
TOP_LOGPROBS = 20
LOGIT_BIASES = 1024
