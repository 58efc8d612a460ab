"""The tokenizer that a GGUF file describes."""

from typing import Any, NamedTuple

import tokenizers
from tokenizers import AddedToken, Regex, decoders, normalizers, pre_tokenizers, processors

from inferry.core.errors import LoadError
from inferry.engine.config import Config

_NORMAL, _UNKNOWN, _CONTROL, _USER_DEFINED, _UNUSED = 1, 2, 3, 4, 5
_MAX_PIECE_LENGTH = 256  # of a token that is built by merging
_SPECIALS = {"bos_token": "bos", "eos_token": "eos", "unk_token": "unknown", "pad_token": "padding"}
# A file has room for few of a model's end tokens, so llama.cpp knows the others by their texts.
_ENDINGS = {"<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<|end|>", "<|endoftext|>", "<|end_of_text|>"}
_GEMMA_ENDINGS = {"<eos>", "<end_of_turn>", "<turn|>", "<|tool_response>"}
_HARMONY_ENDINGS = {"<|return|>", "<|call|>"}
# Phi-3's other special tokens swallow the spaces after them, which no file records.
_PHI3_UNSTRIPPED = {"<unk>", "<s>", "<|endoftext|>"}


class _Splitting(NamedTuple):
    patterns: tuple[str, ...]
    whole_words: bool = False  # a word that is a token is taken as it is, whatever the merges say
    composes: bool = False  # text is first put in Unicode's composed form


_CLITICS = "'s|'t|'re|'ve|'m|'ll|'d"
_SPACES = r"\s+(?!\S)|\s+"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_GPT2 = rf"{_CLITICS}| ?\p{{L}}+| ?\p{{N}}+| ?[^\s\p{{L}}\p{{N}}]+|{_SPACES}"


def word_pattern(digits: str, letters: str = r"\p{L}") -> str:
    """GPT-4's pattern, which many have taken over with their own rule for digits."""
    marks = rf" ?[^\s{letters}\p{{N}}]+[\r\n]*"
    return rf"(?i:{_CLITICS})|{_LEAD}[{letters}]+|\p{{N}}{digits}|{marks}|\s*[\r\n]+|{_SPACES}"


def _cased_words(ending: str, digits: str) -> str:
    word = f"{_LEAD}{_UPPER}*{_LOWER}+{ending}|{_LEAD}{_UPPER}+{_LOWER}*{ending}"
    return rf"{word}|\p{{N}}{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|\s*[\r\n]+|{_SPACES}"


# A file only names the way in which its text is cut into words.
_SPLITTINGS = {
    name: splitting
    for names, splitting in {
        "gpt-2 phi-2 mpt olmo granite-docling": _Splitting((_GPT2,)),
        "smollm starcoder refact command-r codeshell exaone": _Splitting((r"\p{N}", _GPT2)),
        "llama-bpe llama3 llama-v3 falcon3 lfm2": _Splitting(
            (word_pattern("{1,3}"),), whole_words=True
        ),
        "modern-bert": _Splitting((_GPT2,), composes=True),
        "dbrx smaug-bpe": _Splitting((word_pattern("{1,3}"),)),
        "qwen2 deepseek-r1-qwen": _Splitting((word_pattern(""),), composes=True),
        "qwen35": _Splitting((word_pattern("", r"\p{L}\p{M}"),), composes=True),
        "tekken": _Splitting((_cased_words("", ""),), whole_words=True),
        "gpt-4o": _Splitting((_cased_words(f"(?i:{_CLITICS})?", "{1,3}"),)),
        "deepseek-coder": _Splitting(
            (
                r"[\r\n]",
                r"\s?\p{L}+",
                r"\s?\p{P}+",
                "[\u4e00-\u9fa5\u0800-\u4e00\uac00-\ud7ff]+",
                r"\p{N}",
            )
        ),
    }.items()
    for name in names.split()
}


def assemble(settings: Config) -> tokenizers.Tokenizer | None:
    builders = {
        "gpt2": _byte_level,
        "llama": _sentence_pieces,
        "gemma4": _merged_pieces,
        "bert": _word_pieces,
        "none": None,
        "no_vocab": None,
    }
    if not (build := settings.choice("tokenizer.ggml.model", builders, "none")):
        return None
    tokens, kinds = _tokens(settings)
    ids = {token: i for i, token in enumerate(tokens) if kinds[i] != _UNUSED}
    inner = build(settings, ids)
    strips = build is _sentence_pieces and settings.fields.get("general.architecture") == "phi3"
    inner.add_tokens(
        [
            AddedToken(
                token,
                normalized=False,
                special=kinds[i] != _USER_DEFINED,
                rstrip=strips and token not in _PHI3_UNSTRIPPED,
            )
            for token, i in ids.items()
            if kinds[i] in (_UNKNOWN, _CONTROL, _USER_DEFINED)
        ]
    )
    if build is _word_pieces:
        inner.post_processor = _bert_frame(settings)
        return inner
    usual = {"bos": build is not _byte_level or inner.model.ignore_merges, "eos": False}
    added = {
        end: token
        for end, is_usual in usual.items()
        if settings.get(f"tokenizer.ggml.add_{end}_token", bool, is_usual)
        and (token := _special(settings, end)) is not None
    }
    # The library would read a colon or a dollar in a token's own text as part of the template.
    inner.post_processor = processors.TemplateProcessing(
        single=[name for name in ("bos", "$A", "eos") if name in (*added, "$A")],
        special_tokens=[{"id": end, "ids": [i], "tokens": [tokens[i]]} for end, i in added.items()],
    )
    return inner


def tokenizer_settings(settings: Config) -> dict[str, Any]:
    """As `tokenizer_config.json` would have them."""
    tokens, _ = _tokens(settings)
    ids = {name: _special(settings, own) for name, own in _SPECIALS.items()}
    specials = {name: tokens[i] for name, i in ids.items() if i is not None and tokens}
    return specials | {"chat_template": settings.get("tokenizer.chat_template", str, "") or None}


def end_tokens(settings: Config) -> list[int]:
    tokens, kinds = _tokens(settings)
    named = (_special(settings, name) for name in ("eos", "eot", "eom"))
    controls = {token: i for i, token in enumerate(tokens) if kinds[i] == _CONTROL}
    endings = _ENDINGS
    if controls.keys() >= _HARMONY_ENDINGS:  # where <|end|> ends one message of several in a turn
        endings = (_ENDINGS | _HARMONY_ENDINGS) - {"<|end|>"}
    known = [controls.get(token) for token in endings]
    if settings.get("general.architecture", str, "").startswith("gemma"):  # of any token type
        known += [i for i, token in enumerate(tokens) if token in _GEMMA_ENDINGS]
    return sorted({i for i in (*named, *known) if i is not None})


def _tokens(settings: Config) -> tuple[list[str], list[int]]:
    tokens = _list(settings, "tokens", str, [])
    return tokens, _list(settings, "token_type", int, [_NORMAL] * len(tokens))


def _list(settings: Config, name: str, kind: type, default: list[Any]) -> list[Any]:
    """It must be as long as the default, unless that is empty."""
    values = settings.get(f"tokenizer.ggml.{name}", list, default)
    if (values and type(values[0]) is not kind) or (default and len(values) != len(default)):
        raise LoadError(
            f"{settings.name} is damaged: tokenizer.ggml.{name} doesn't fit its tokens."
        )
    return values


def _special(settings: Config, name: str) -> int | None:
    key = f"tokenizer.ggml.{name}_token_id"
    if settings.fields.get(key, -1) in (-1, 2**32 - 1):
        return None
    return settings.token(key, len(_tokens(settings)[0]) or 2**31)


def _merges(settings: Config) -> list[tuple[str, str]]:
    pairs = (merge.partition(" ") for merge in _list(settings, "merges", str, []))
    return [(left, right) for left, _, right in pairs]


def _byte_level(settings: Config, ids: dict[str, int]) -> tokenizers.Tokenizer:
    splitting = settings.choice("tokenizer.ggml.pre", _SPLITTINGS)
    model = tokenizers.models.BPE(ids, _merges(settings), ignore_merges=splitting.whole_words)
    inner = tokenizers.Tokenizer(model)
    if settings.get("tokenizer.ggml.normalizer.nfc", bool, splitting.composes):
        inner.normalizer = normalizers.NFC()
    splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in splitting.patterns]
    letters = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    inner.pre_tokenizer = pre_tokenizers.Sequence([*splits, letters])
    inner.decoder = decoders.ByteLevel()
    return inner


def _sentence_pieces(settings: Config, ids: dict[str, int]) -> tokenizers.Tokenizer:
    """SentencePiece joins the two neighbours that make the token with the best score."""
    tokens, _ = _tokens(settings)
    scores = _list(settings, "scores", float, [0.0] * len(tokens))
    merges = [
        (token[:cut], token[cut:])
        for token in sorted(ids, key=lambda token: -scores[ids[token]])
        if len(token) <= _MAX_PIECE_LENGTH
        for cut in range(1, len(token))
        if token[:cut] in ids and token[cut:] in ids
    ]
    return _pieces(settings, ids, merges)


def _word_pieces(settings: Config, ids: dict[str, int]) -> tokenizers.Tokenizer:
    """A file marks the pieces that begin a word. WordPiece marks those that continue one."""
    tokens, kinds = _tokens(settings)

    def respelled(token: str, kind: int) -> str:
        if token.startswith("▁"):
            return token[1:]
        return f"##{token}" if kind == _NORMAL else token

    pieces = {respelled(token, kinds[i]): i for token, i in ids.items()}
    unknown = tokens[settings.token("tokenizer.ggml.unknown_token_id", len(tokens), 100)]
    inner = tokenizers.Tokenizer(tokenizers.models.WordPiece(pieces, unk_token=unknown))
    lowers = settings.get("tokenizer.ggml.normalizer.lowercase", bool, True)
    strips = settings.get("tokenizer.ggml.normalizer.strip_accents", bool, lowers)
    inner.normalizer = normalizers.BertNormalizer(lowercase=lowers, strip_accents=strips)
    inner.pre_tokenizer, inner.decoder = pre_tokenizers.BertPreTokenizer(), decoders.WordPiece()
    return inner


def _bert_frame(settings: Config) -> processors.PostProcessor:
    tokens, _ = _tokens(settings)
    older = settings.get("tokenizer.ggml.cls_token_id", int, 101)
    first = settings.token("tokenizer.ggml.bos_token_id", len(tokens), older)
    last = settings.token(
        "tokenizer.ggml.seperator_token_id", len(tokens), 102
    )  # so spelt in files
    return processors.BertProcessing((tokens[last], last), (tokens[first], first))


def _merged_pieces(settings: Config, ids: dict[str, int]) -> tokenizers.Tokenizer:
    """Gemma 4's, which lists its merges."""
    return _pieces(settings, ids, _merges(settings))


def _pieces(
    settings: Config, ids: dict[str, int], merges: list[tuple[str, str]]
) -> tokenizers.Tokenizer:
    unknown = _tokens(settings)[0][_special(settings, "unknown") or 0]
    model = tokenizers.models.BPE(ids, merges, unk_token=unknown, byte_fallback=True)
    inner = tokenizers.Tokenizer(model)
    writing: list[normalizers.Normalizer] = [normalizers.Replace(" ", "▁")]
    reading = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    if settings.get("tokenizer.ggml.add_space_prefix", bool, True):
        writing.append(normalizers.Prepend("▁"))
        reading.append(decoders.Strip(" ", left=1))
    inner.normalizer, inner.decoder = normalizers.Sequence(writing), decoders.Sequence(reading)
    return inner
