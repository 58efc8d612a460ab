"""Reading a checkpoint's tokenizer, so that it gives the ids that transformers gives."""

from pathlib import Path
from typing import Any

import tokenizers
from tokenizers import AddedToken, Regex, decoders, normalizers, pre_tokenizers, processors

from inferry.core.errors import LoadError, quote
from inferry.engine.checkpoint import Checkpoint
from inferry.engine.config import read_json
from inferry.engine.gguf.vocabulary import word_pattern
from inferry.tasks.tokenizer import NumberTokenizer, Tokenizer

_SPECIAL_NAMES = (
    "bos_token",
    "eos_token",
    "unk_token",
    "pad_token",
    "cls_token",
    "sep_token",
    "mask_token",
)
_BERT_SPECIALS = {
    f"{name}_token": f"[{name.upper()}]" for name in ("unk", "pad", "cls", "sep", "mask")
}
_ROBERTA_SPECIALS = {
    "bos_token": "<s>",
    "eos_token": "</s>",
    "unk_token": "<unk>",
    "pad_token": "<pad>",
    "cls_token": "<s>",
    "sep_token": "</s>",
    "mask_token": "<mask>",
}
_USUAL_CLASSES = {"qwen2": "Qwen2", "qwen3": "Qwen2", "roberta": "Roberta", "bart": "Bart"}
_SENTENCEPIECE = ("tokenizer.model", "spiece.model", "spm.model", "sentencepiece.bpe.model")
_TOKEN_FIELDS = ("content", "single_word", "lstrip", "rstrip", "normalized", "special")


def read_tokenizer(checkpoint: Checkpoint) -> Tokenizer:
    folder, settings = checkpoint.path, checkpoint.settings("special_tokens_map.json")
    settings |= checkpoint.settings("tokenizer_config.json")
    try:
        specials = {name: _text(settings[name]) for name in _SPECIAL_NAMES if settings.get(name)}
        if (inner := checkpoint.tokenizer()) is not None:
            _set_spacing(inner, settings)
            _set_casing(inner, settings)
            _add_tokens(inner, folder, settings, specials)
        elif (folder / "vocab.json").exists() or (folder / "merges.txt").exists():
            model_type = checkpoint.config.get("model_type", str)
            inner = _from_vocabulary(folder, model_type, settings, specials)
        elif (folder / "vocab.txt").exists():
            inner = _from_word_pieces(folder, settings, specials)
        elif model := next((name for name in _SENTENCEPIECE if (folder / name).exists()), None):
            raise LoadError(
                f"{folder} has only a SentencePiece {model}. Load that with transformers' "
                "AutoTokenizer and save it again, which writes a tokenizer.json."
            )
        else:
            return NumberTokenizer()
        tokenizer = Tokenizer(inner, specials)
        tokenizer.keeps_end = settings.get("truncation_side") == "left"
        if not isinstance(inner.model, tokenizers.models.BPE):  # which keeps spaces as they were
            tokenizer.closes_gaps = settings.get("clean_up_tokenization_spaces") is True
        return tokenizer
    except LoadError:
        raise
    except Exception as error:  # the library raises plain Exception
        raise LoadError(f"Can't read the tokenizer in {folder}: {error}") from error


def _text(token: str | dict[str, str]) -> str:
    return token if isinstance(token, str) else token["content"]


def _set_spacing(inner: tokenizers.Tokenizer, settings: dict[str, Any]) -> None:
    """Where the two files disagree on leading spaces, `tokenizer_config.json` wins."""
    kind, prefix_space = settings.get("tokenizer_class") or "", settings.get("add_prefix_space")
    first = inner.pre_tokenizer
    if kind.startswith(("GPT2", "Roberta", "Bart")) and isinstance(first, pre_tokenizers.ByteLevel):
        if prefix_space is not None:
            first.add_prefix_space = prefix_space
    elif kind.startswith("Llama") and (
        first is None or isinstance(first, pre_tokenizers.Metaspace)
    ):
        # Only "legacy" tokenizers put a space after each special token, as well as at the start.
        scheme = "always" if settings.get("legacy") else "first"
        inner.normalizer = normalizers.Sequence([])
        inner.pre_tokenizer = pre_tokenizers.Metaspace(
            prepend_scheme="never" if prefix_space is False else scheme, split=False
        )


def _set_casing(inner: tokenizers.Tokenizer, settings: dict[str, Any]) -> None:
    """The same for what BERT's tokenizers do to case, accents and Chinese characters."""
    if isinstance(normalizer := inner.normalizer, normalizers.BertNormalizer):
        normalizer.lowercase = settings.get("do_lower_case", normalizer.lowercase)
        normalizer.strip_accents = settings.get("strip_accents", normalizer.strip_accents)
        splits = settings.get("tokenize_chinese_chars", normalizer.handle_chinese_chars)
        normalizer.handle_chinese_chars = splits


def _add_tokens(
    inner: tokenizers.Tokenizer, folder: Path, settings: dict[str, Any], specials: dict[str, str]
) -> None:
    """Adds the tokens that only the smaller files list."""
    listed = read_json(folder / "added_tokens.json", optional=True)
    entries = {token: {"content": text} for text, token in listed.items()}
    entries |= {int(key): entry for key, entry in settings.get("added_tokens_decoder", {}).items()}
    known = {token.content for token in inner.get_added_tokens_decoder().values()}
    inner.add_tokens(
        [
            AddedToken(**{field: entry[field] for field in _TOKEN_FIELDS if field in entry})
            for _, entry in sorted(entries.items())
            if entry["content"] not in known
        ]
    )
    known = {token.content for token in inner.get_added_tokens_decoder().values() if token.special}
    named = [*specials.values(), *map(_text, settings.get("additional_special_tokens") or [])]
    inner.add_special_tokens([text for text in named if text not in known])


def _from_vocabulary(
    folder: Path, model_type: str, settings: dict[str, Any], specials: dict[str, str]
) -> tokenizers.Tokenizer:
    """Assembles the tokenizer that `vocab.json` and `merges.txt` imply. Completes `specials`."""
    kind = settings.get("tokenizer_class") or _USUAL_CLASSES.get(model_type, "GPT2")
    if not kind.startswith(("GPT2", "Qwen2", "Roberta", "Bart")):
        raise LoadError(f"The tokenizer_class {quote(kind)} needs a tokenizer.json in {folder}.")
    lines = (folder / "merges.txt").read_text("utf-8-sig").split("\n")
    pairs = (line.split(" ") for line in lines if line and not line.startswith("#version"))
    merges = [(left, right) for left, right in pairs]
    inner = tokenizers.Tokenizer(tokenizers.models.BPE(read_json(folder / "vocab.json"), merges))
    inner.decoder = decoders.ByteLevel()
    prefix_space = bool(settings.get("add_prefix_space"))
    is_roberta = kind.startswith(("Roberta", "Bart"))
    if kind.startswith("Qwen2"):
        inner.normalizer = normalizers.NFC()
        words = pre_tokenizers.Split(Regex(word_pattern(digits="")), "isolated")
        letters = pre_tokenizers.ByteLevel(add_prefix_space=prefix_space, use_regex=False)
        inner.pre_tokenizer = pre_tokenizers.Sequence([words, letters])
    else:
        inner.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=prefix_space)
        if is_roberta:
            specials |= _ROBERTA_SPECIALS | specials
        specials.setdefault("bos_token", "<|endoftext|>")
    specials.setdefault("eos_token", "<|endoftext|>")
    _add_tokens(inner, folder, settings, specials)
    if is_roberta:
        inner.post_processor = processors.RobertaProcessing(*_separators(inner, specials))
    elif settings.get("add_bos_token"):
        bos = specials["bos_token"]
        inner.post_processor = processors.TemplateProcessing(
            single=[bos, "$A"], special_tokens=[(bos, inner.token_to_id(bos))]
        )
    return inner


def _from_word_pieces(
    folder: Path, settings: dict[str, Any], specials: dict[str, str]
) -> tokenizers.Tokenizer:
    """Assembles the tokenizer that `vocab.txt` implies. Completes `specials`."""
    kind = settings.get("tokenizer_class") or "BertTokenizer"
    if not kind.startswith(("BertTokenizer", "DistilBertTokenizer", "ErnieTokenizer")):
        raise LoadError(f"The tokenizer_class {quote(kind)} needs a tokenizer.json in {folder}.")
    specials |= _BERT_SPECIALS | specials
    pieces = read_word_pieces(folder / "vocab.txt")
    if missing := [specials[name] for name in _BERT_SPECIALS if specials[name] not in pieces]:
        raise LoadError(f"{folder}/vocab.txt lacks {', '.join(missing)}.")
    inner = word_piece_tokenizer(pieces, settings, specials["unk_token"])
    _add_tokens(inner, folder, settings, specials)
    inner.post_processor = processors.BertProcessing(*_separators(inner, specials))
    return inner


def _separators(inner: tokenizers.Tokenizer, specials: dict[str, str]) -> list[Any]:
    texts = specials["sep_token"], specials["cls_token"]
    return [(text, inner.token_to_id(text)) for text in texts]


def read_word_pieces(file: Path) -> dict[str, int]:
    """A token's id is the number of its line."""
    try:
        text = file.read_text("utf-8-sig")
    except OSError as error:
        raise LoadError(f"Can't read {file}: {error.strerror}.") from error
    except UnicodeDecodeError as error:
        raise LoadError(f"{file} isn't UTF-8, at byte {error.start}. Save it as UTF-8.") from error
    # Not `splitlines`: Chinese vocabularies have Unicode's own line separators as tokens.
    return {line.rstrip(" \t") or line: i for i, line in enumerate(text.rstrip("\n").split("\n"))}


def word_piece_tokenizer(
    pieces: dict[str, int], settings: dict[str, Any], unknown: str = "[UNK]"
) -> tokenizers.Tokenizer:
    """BERT's, as yet with no special tokens."""
    inner = tokenizers.Tokenizer(tokenizers.models.WordPiece(pieces, unk_token=unknown))
    inner.normalizer = normalizers.BertNormalizer()
    _set_casing(inner, settings)
    inner.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    inner.decoder = decoders.WordPiece()
    return inner
