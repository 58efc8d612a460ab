"""The prompt in which a language model is shown a query and a document."""

import secrets
from collections.abc import Iterator

from inferry.core import limits
from inferry.core.errors import ContextLengthError, InferryError, InvalidRequestError, LoadError
from inferry.engine.checkpoint import Checkpoint
from inferry.engine.config import Config
from inferry.engine.direct import Tokens
from inferry.tasks.chat.template import ChatTemplate
from inferry.tasks.inputs import Inputs, Reader, Text, check_text
from inferry.tasks.sentence_modules import default_prompt
from inferry.tasks.tokenizer_files import read_tokenizer

# What Qwen3-Reranker was trained on. Its first checkpoints don't say.
_QWEN = (
    "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query and "
    'the Instruct provided. Note that the answer can only be "yes" or "no".<|im_end|>\n'
    "<|im_start|>user\n<Instruct>: {{ messages[0].content }}\n<Query>: {{ messages[1].content }}\n"
    "<Document>: {{ messages[2].content }}<|im_end|>\n"
    "<|im_start|>assistant\n<think>\n\n</think>{{ '\\n\\n' }}"
)
_QWEN_INSTRUCTION = "Given a web search query, retrieve relevant passages that answer the query"
_PLACEHOLDER = secrets.token_hex()


class PairTemplate:
    """A chat template that takes messages with the roles "query" and "document"."""

    def __init__(self, template: ChatTemplate, instruction: str) -> None:
        self._template, self._instruction = template, instruction

    @classmethod
    def load(cls, checkpoint: Checkpoint) -> "PairTemplate | None":
        """The checkpoint's own, if it has one."""
        template = ChatTemplate.load(checkpoint, {})
        if not template or not any(role in template.source for role in ('"query"', "'query'")):
            return None
        template = ChatTemplate(template.source, read_tokenizer(checkpoint).specials)
        settings = Config(checkpoint.settings("config_sentence_transformers.json"))
        own = cls(template, default_prompt(settings))
        try:
            own._around_document("a", None)
        except InferryError:
            return None
        return own

    @classmethod
    def usual_for(cls, checkpoint: Checkpoint) -> "PairTemplate":
        if checkpoint.config.get("model_type", str) != "qwen3":
            raise LoadError(
                f"{checkpoint.path} holds a language model, for inferry.Generator. To rerank, it "
                'needs a chat template that takes the roles "query" and "document".'
            )
        return cls(ChatTemplate(_QWEN, {}), _QWEN_INSTRUCTION)

    def fill(
        self,
        reader: Reader,
        instruction: object,
        query: Text,
        documents: Inputs,
        document_tokens: int | None,
    ) -> Iterator[tuple[Tokens, int, bool]]:
        """For each document: the prompt, its length uncut, and whether `document_tokens` cut it."""
        if not isinstance(query, str) or not all(isinstance(x, str) for x in documents.items):
            raise InvalidRequestError("This model takes texts, not token ids.", param="documents")
        before, after = self._around_document(query, _checked(instruction))
        limit = reader.limit_for(documents)
        start, end = reader.tokenizer.encode_starts([before, after], limit)
        if (room := limit - len(end)) <= len(start):
            raise ContextLengthError(
                f"query leaves no room for a document: this model's maximum context length is "
                f"{limit} tokens.",
                param="query",
            )
        for [ids] in reader.split(documents, lambda document: before + document):
            kept = ids[: len(start) + document_tokens] if document_tokens else ids
            yield Tokens(kept[:room] + end), len(kept) + len(end), len(kept) < len(ids)

    def _around_document(self, query: str, instruction: str | None) -> tuple[str, str]:
        texts = {
            "system": instruction or self._instruction,
            "query": query,
            "document": _PLACEHOLDER,
        }
        messages = [{"role": role, "content": text} for role, text in texts.items() if text]
        before, found, after = self._template.render(messages).partition(_PLACEHOLDER)
        if not found or _PLACEHOLDER in after:
            raise InferryError("The model's template doesn't show a document once.")
        return before, after


def _checked(instruction: object) -> str | None:
    if instruction is None:
        return None
    if not isinstance(instruction, str) or len(instruction) > limits.TEMPLATE_CHARACTERS:
        raise InvalidRequestError(
            f"instruction must be a text of at most {limits.TEMPLATE_CHARACTERS} characters.",
            param="instruction",
        )
    return str(check_text(instruction, "instruction"))
