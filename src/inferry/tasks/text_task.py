"""What every model that reads text has."""

from inferry.core import limits
from inferry.core.errors import ContextLengthError
from inferry.tasks.quota import Task
from inferry.tasks.tokenizer import Tokenizer


class TextTask(Task):
    action = "read text"

    tokenizer: Tokenizer
    family: str  # its `model_type`
    vocabulary: int  # its size
    context: int  # in tokens

    def check_characters(self, count: int, name: str) -> None:
        limit = max(limits.PROMPT_CHARACTERS, limits.CHARACTERS_PER_CONTEXT_TOKEN * self.context)
        if count > limit:
            raise self._too_long(name, f"{count} characters, which is over the limit of {limit}")

    def tokenize(self, text: str, name: str, *, add_specials: bool) -> list[int]:
        """The tokens needn't fit the context."""
        self.check_characters(len(text), name)
        return self.tokenizer.encode(text, add_specials=add_specials)

    def _too_long(self, name: str, size: str, remark: str = "") -> ContextLengthError:
        """LiteLLM knows the error by OpenAI's words for the limit."""
        limit = f"this model's maximum context length is {self.context} tokens{remark}"
        return ContextLengthError(f"{name} has {size}, but {limit}.", param=name)
