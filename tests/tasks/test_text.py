"""Tokenizers, chat templates and text streams."""

import json
import random
import shutil
from itertools import pairwise
from types import SimpleNamespace

import pytest
import tiny
import tokenizers
import transformers
from heap import allocated_bytes
from huggingface_hub import hf_hub_download
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import decoders, normalizers, processors

import inferry
from inferry.core.conversation import Text
from inferry.core.generation import Sampling, TokenLogprob
from inferry.engine.checkpoint import FolderCheckpoint
from inferry.engine.hub import locate
from inferry.protocols.openai.completions import CompletionRequest, CompletionTranslator
from inferry.tasks.answers import AnswerReader
from inferry.tasks.chat.forms import Form
from inferry.tasks.chat.template import ChatTemplate
from inferry.tasks.generation import Prompt
from inferry.tasks.job import Delta
from inferry.tasks.text_stream import TextStream
from inferry.tasks.tokenizer import Tokenizer
from inferry.tasks.tokenizer_files import read_tokenizer

AWKWARD = "  It's 12345 cafe\u0301s,\r\n\n\t渡し船 ⛴️🙂 <|endoftext|> don't . "
LETTERS = "ab é船🙂"


@settings(max_examples=400)
@given(
    st.text(LETTERS, max_size=20),
    st.lists(st.text(LETTERS, min_size=1, max_size=3), max_size=3),
    st.lists(st.integers(0, 5), min_size=80, max_size=80),
)
def test_a_stream_ends_at_the_first_stop_string_however_it_is_cut(text, stop, sizes):
    stream, rest, received = TextStream(stop), text, ""
    for size in sizes:
        if not stream.stop_string:
            received += stream.push(rest[:size])
            rest = rest[size:]
    if not stream.stop_string:
        received += stream.push(rest, last=True)

    ends = [(i, i - len(s), s) for i in range(len(text) + 1) for s in stop if text[:i].endswith(s)]
    _, end, found = min(ends, default=(0, None, None))
    assert (received, stream.stop_string) == (text[:end], found)


def test_an_answer_holds_back_no_more_than_it_must():
    pieces = [b"an E", b"N", b"T \xe8\x88", b"\xb9\xff"]
    tokenizer = SimpleNamespace(
        piece=pieces.__getitem__, is_special=lambda _: False, closes_gaps=False
    )
    answer = AnswerReader(tokenizer, Form(), ["END"], ())
    expected = [[Text("an ")], [], [Text("ENT ")], [Text("船\ufffd")]]
    assert [answer.read([token]) for token in range(4)] == expected


@pytest.fixture(scope="module")
def gpt2():
    return read_tokenizer(FolderCheckpoint(locate(tiny.GPT2, print)))


@given(st.lists(st.integers(0, 50255), max_size=12))
def test_pieces_add_up_to_the_librarys_text(gpt2, ids):
    assert b"".join(map(gpt2.piece, ids)).decode(errors="replace") == gpt2.decode(ids)


def sentencepiece():
    """In the style of Llama 2."""
    names = ["<unk>", "<s>", "</s>", "▁", "a", "b", "▁a", *(f"<0x{i:02X}>" for i in range(256))]
    vocabulary = {name: i for i, name in enumerate(names)}
    inner = tokenizers.Tokenizer(
        tokenizers.models.BPE(vocabulary, [("▁", "a")], byte_fallback=True)
    )
    inner.normalizer = normalizers.Sequence(
        [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    )
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    inner.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1, 0)])
    inner.add_special_tokens(names[:3])
    inner.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    return inner


@pytest.mark.parametrize(
    ("kind", "config"),
    [
        ("LlamaTokenizer", {"legacy": False}),
        ("LlamaTokenizer", {"legacy": True}),
        ("LlamaTokenizer", {"add_prefix_space": False}),
        ("GPT2Tokenizer", {"add_prefix_space": True}),
        ("GPT2Tokenizer", {"added_tokens_decoder": {"331": {"content": "</s>", "special": True}}}),
        ("GPT2Tokenizer", {"eos_token": "</s>"}),
    ],
)
def test_tokenizer_config_applies_as_in_transformers(kind, config, tmp_path):
    inner = sentencepiece() if "Llama" in kind else tiny.tokenizer().backend_tokenizer
    inner.save(str(tmp_path / "tokenizer.json"))
    named = (
        {} if "Llama" in kind else dict.fromkeys(["bos_token", "eos_token", "unk_token"], "<end>")
    )
    config = {"tokenizer_class": kind, **named, **config}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(config))
    theirs, ours = (
        transformers.AutoTokenizer.from_pretrained(tmp_path),
        read_tokenizer(FolderCheckpoint(tmp_path)),
    )
    for text in ("a</s>\n[a]", " a", "the ab</s> a"):
        assert ours.encode(text, add_specials=True) == theirs(text).input_ids


def test_echoed_offsets_skip_what_the_tokenizer_added():
    tokenizer, text = Tokenizer(sentencepiece(), {}), "a b船"
    prompt = tokenizer.encode(text, add_specials=True)
    model = SimpleNamespace(
        has_encoder=False,
        tokenizer=tokenizer,
        sampling=lambda options, **_: Sampling.read(options),
        encode=lambda *_, **__: Prompt(prompt, Form()),
    )
    request = CompletionRequest.read({"prompt": text, "echo": True, "logprobs": 0, "stream": True})
    scores = [TokenLogprob(token, 0, {}) for token in (*prompt[1:], 6, 2)]
    [chunk] = CompletionTranslator(request, model, "m").update(
        Delta(0, [Text(" a")], scores, "stop")
    )
    [choice] = chunk["choices"]
    assert choice["logprobs"]["text_offset"] == [0, 0, 1, 2, 3, 3, 3, 4, 6]


def test_sentencepiece_spaces_and_byte_tokens():
    inner = sentencepiece()
    inner.enable_truncation(2)
    tokenizer = Tokenizer(inner, {})
    first, *rest = tokenizer.encode("ab  a船\n", add_specials=False)
    tail = b"".join(map(tokenizer.piece, rest))
    assert (tokenizer.piece(first) + tail).decode() == " ab  a船\n"
    assert (tokenizer.opening_piece(first) + tail).decode() == "ab  a船\n"


@pytest.mark.parametrize("kind", ["GPT2Tokenizer", "Qwen2Tokenizer"])
@pytest.mark.parametrize("name", [tiny.GPT2, tiny.SMOLLM])
def test_a_vocabulary_with_merges_matches_transformers(name, kind, tmp_path):
    for file in ("config.json", "vocab.json", "merges.txt", "tokenizer_config.json"):
        shutil.copyfile(hf_hub_download(name, file), tmp_path / file)
    config = tmp_path / "tokenizer_config.json"
    config.write_text(json.dumps({**json.loads(config.read_text()), "tokenizer_class": kind}))
    text = AWKWARD + "<|im_start|>user<repo_name>" + tiny.PROSE
    expected = getattr(transformers, kind).from_pretrained(tmp_path)(text).input_ids
    assert read_tokenizer(FolderCheckpoint(tmp_path)).encode(text, add_specials=True) == expected


@pytest.mark.parametrize(
    "source",
    [
        None,
        "{% for m in messages %}\n  {% if loop.index > 2 %}{% break %}{% endif %}\n"
        "  {% generation %}{{ m | tojson }}{% endgeneration %}{{ eos_token }}\n{% endfor %}",
    ],
)
def test_chat_templates_match_transformers(source, tmp_path):
    theirs = transformers.AutoTokenizer.from_pretrained(tiny.SMOLLM)
    folder = locate(tiny.SMOLLM, print)
    if source:
        theirs.chat_template, folder = source, tmp_path
        theirs.save_pretrained(folder)
    roles = ("user", "assistant", "user")
    messages = [{"role": role, "content": AWKWARD + "{{ 1 }}"} for role in roles]
    ours = ChatTemplate.load(
        FolderCheckpoint(folder), read_tokenizer(FolderCheckpoint(folder)).specials
    )
    expected = theirs.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
    assert ours.render(messages) == expected


def test_a_template_is_sandboxed_and_may_refuse_or_be_broken(caplog):
    ChatTemplate("{% if %}", {})
    assert "chat template is broken" in caplog.text
    hello = [{"role": "user", "content": "hello"}]
    with pytest.raises(inferry.InferryError, match="unsafe"):
        ChatTemplate("{{ messages.__class__.__mro__ }}", {}).render(hello)
    with pytest.raises(inferry.InvalidRequestError, match="must alternate"):
        ChatTemplate("{{ raise_exception('Roles must alternate') }}", {}).render(hello)


@given(st.lists(st.sampled_from([" ", ".", ",", "'", "n", "t", "s", "ve", "x", " '"]), max_size=12))
def test_gaps_are_closed_as_in_transformers_however_the_text_is_cut(pieces):
    stream = TextStream(closes_gaps=True)
    text = "".join(map(stream.push, pieces)) + stream.push("", last=True)
    assert text == tiny.word_pieces().clean_up_tokenization("".join(pieces))


def test_a_template_that_is_badly_listed_or_fails_in_python(tmp_path):
    listed = ["stray", {"name": "default", "template": "{{ messages[0].content + 1 }}"}]
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"chat_template": listed}))
    with pytest.raises(inferry.InferryError, match="chat template failed: can only concatenate"):
        ChatTemplate.load(FolderCheckpoint(tmp_path), {}).render(
            [{"role": "user", "content": "Hi"}]
        )


@pytest.mark.parametrize(
    "source",
    [
        "{{ namespace(__html__=1) }}",
        "{% set n = namespace() %}{% set n.__class__ = 1 %}",
        "{{ dict.update(messages[0], role='x') }}",
        "{{ dict.mro() }}",
    ],
)
def test_a_template_gets_no_class_and_no_special_name(source):
    messages = [{"role": "user", "content": "a"}]
    with pytest.raises(inferry.InferryError, match="chat template failed"):
        ChatTemplate(source, {}).render(messages)
    usual = "{% set n = namespace(a=dict(b=1)) %}{% set n.c = 2 %}{{ n.a.b + n.c }}"
    assert ChatTemplate(usual, {}).render(messages) == "3"


def test_a_tokenizer_that_is_dropped_leaves_no_words_behind():
    checkpoint, rng = FolderCheckpoint(locate(tiny.SMOLLM, vet=bool)), random.Random(0)
    text = " ".join("".join(rng.choices("abcdefgh", k=7)) for _ in range(5000))
    readings = []
    for _ in range(4):
        read_tokenizer(checkpoint).encode(text, add_specials=False)
        readings.append(allocated_bytes())
    assert min(b - a for a, b in pairwise(readings)) < 500_000  # each would leave 2 MB
