"""GGUF files, against the `gguf` package's reading of them and transformers' forward pass."""

import shutil
import time
import tracemalloc
from contextlib import suppress

import gguf
import gguf_files
import numpy as np
import pytest
import tiny
import tokenizers
from fuzz.noise import fuzzing
from hypothesis import example, given
from hypothesis import strategies as st
from support import serving

import inferry
from inferry.engine import _native
from inferry.engine.config import Config
from inferry.engine.gguf import vocabulary
from inferry.engine.gguf.blocks import BLOCK_TYPES
from inferry.engine.hub import find_checkpoint
from inferry.engine.recording import record
from inferry.tasks.loading import capability_of

IDS = tiny.token_ids(70)
TYPES = [each.name for each in BLOCK_TYPES.values()]
TEXTS = [tiny.PROSE, " Hello,\n\n  wörld 🦙 1234567 I'M\t渡船", "", "a<end> b"]


def assert_matches(file, model):
    actual = inferry.Generator(file, precision="fp32").logits(IDS)
    np.testing.assert_allclose(actual, tiny.logits(model, IDS), atol=3e-4)


def described(architecture="llama", **tokenizer):
    fields = {f"tokenizer.ggml.{key}": value for key, value in tokenizer.items()}
    return Config(fields | {"general.architecture": architecture})


def as_q4_k_m(name):
    return "Q6_K" if name.split(".")[-2] in ("attn_v", "ffn_down", "token_embd") else "Q4_K"


@pytest.fixture(scope="module")
def mixed(tmp_path_factory):
    model = gguf_files.model(tie_word_embeddings=True)
    return gguf_files.save(model, tmp_path_factory.mktemp("gguf") / "tiny.gguf", as_q4_k_m)


@pytest.mark.parametrize("kind", TYPES)
def test_each_type_keeps_its_weights_in_about_its_own_size(kind, tmp_path, monkeypatch):
    model = gguf_files.model(tie_word_embeddings=TYPES.index(kind) % 2 == 0)
    file = gguf_files.save(model, tmp_path / "model.gguf", lambda name: kind)
    assert_matches(file, model)
    expected = tiny.logits(model, IDS)
    for isa in _native.instruction_sets():
        monkeypatch.setenv("INFERRY_ISA", isa)
        logits = inferry.Generator(file).logits(IDS)
        assert tiny.mean_kl(expected, logits) < 1e-3
        alone = inferry.Generator(file, step_tokens=1, max_batch_size=1, threads=1)
        np.testing.assert_array_equal(alone.logits(IDS[:9]), logits[:9])


@pytest.mark.parametrize("kind", ["Q4_0", "Q4_K", "Q5_1", "Q6_K", "IQ4_XS", "MXFP4", "Q8_0"])
def test_weights_take_little_more_memory_than_their_file(kind, tmp_path):
    model = gguf_files.model(vocab_size=30_000, tie_word_embeddings=True, num_hidden_layers=1)
    file = gguf_files.save(model, tmp_path / "model.gguf", lambda name: kind)
    weight_bytes = capability_of(inferry.Generator(file)).describe()["weight_bytes"]
    assert 0.9 < weight_bytes / file.stat().st_size < 1.25


def test_llama_3s_rotary_scaling_comes_as_a_tensor(tmp_path):
    model = gguf_files.model(rope_parameters=tiny.LLAMA3)
    plain = tiny.LLAMA3["rope_theta"] ** -np.arange(0, 1, 1 / 32, dtype=np.float32)
    divisors = plain / model.model.rotary_emb.inv_freq.numpy()
    file = gguf_files.save(
        model, tmp_path / "a.gguf", edit=lambda to: to.add_tensor("rope_freqs.weight", divisors)
    )
    assert_matches(file, model)


def test_a_split_file_is_opened_by_any_part_and_needs_all(tmp_path):
    model = gguf_files.model()
    gguf_files.save(model, tmp_path / "model.gguf", lambda name: "Q8_0", split_max_tensors=8)
    first, second, third = sorted(tmp_path.iterdir())
    assert_matches(first, model)
    assert_matches(third, model)
    with pytest.raises(inferry.LoadError, match="is one of 3 parts"):
        inferry.Generator(shutil.copy(first, tmp_path / "renamed.gguf"))
    second.unlink()
    with pytest.raises(inferry.LoadError, match=r"00002-of-00003\.gguf: No such file"):
        inferry.Generator(first)


def test_a_file_brings_its_tokenizer_template_and_end_token(mixed):
    generator, messages = inferry.Generator(mixed), [{"role": "user", "content": "Hi"}]
    prompt = tiny.tokenizer().apply_chat_template(messages, add_generation_prompt=True).input_ids
    options = {"max_tokens": 9, "temperature": 0}
    assert generator.chat(messages, **options).text == generator.generate(prompt, **options).text
    assert generator.generate("Hi", logit_bias={0: 100}).finish_reason == "stop"
    for text in TEXTS:
        assert find_checkpoint(mixed).tokenizer().encode(text).ids == tiny.tokenizer().encode(text)


def test_a_file_is_known_without_its_suffix(mixed, tmp_path):
    blob = shutil.copy(mixed, tmp_path / "sha256-0123abcd")
    expected = inferry.Generator(mixed).generate("Hi", max_tokens=5, temperature=0).text
    with serving(f"tiny={blob}") as server:
        body = {"model": "tiny", "prompt": "Hi", "max_tokens": 5, "temperature": 0}
        assert (
            server.http.post("/v1/completions", json=body).json()["choices"][0]["text"] == expected
        )


def test_a_real_byte_level_tokenizer_is_assembled_from_what_the_converter_keeps():
    folder = find_checkpoint(tiny.SMOLLM).path
    real = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    special = real.get_added_tokens_decoder()
    fields = {
        "model": "gpt2",
        "pre": "smollm",
        "tokens": [real.id_to_token(i) for i in range(real.get_vocab_size())],
        "token_type": [3 if i in special else 1 for i in range(real.get_vocab_size())],
        "merges": gguf.SpecialVocab(folder, load_merges=True).merges,
    }
    ours = vocabulary.assemble(described(**fields))
    for text in [*TEXTS, "<|im_start|>user\nHi<|im_end|>"]:
        assert ours.encode(text).ids == real.encode(text).ids
        assert ours.decode(real.encode(text).ids, skip_special_tokens=False) == text


def test_sentence_pieces_merge_by_score_and_fall_back_on_bytes():
    pieces = {"<unk>": 0, "<s>": 0, "<0xC3>": 0, "<0xA9>": 0, "bc": -1, "ab": -2, "▁a": -3}
    pieces |= dict.fromkeys("▁abc", -9)
    fields = {
        "model": "llama",
        "tokens": list(pieces),
        "scores": [float(score) for score in pieces.values()],
        "token_type": [2, 3, 6, 6] + [1] * 7,
        "bos_token_id": 1,
    }
    ours = vocabulary.assemble(described(**fields))
    encoded = ours.encode("abc abé")
    assert encoded.tokens == ["<s>", "▁a", "bc", "▁", "ab", "<0xC3>", "<0xA9>"]
    assert ours.decode(encoded.ids) == "abc abé"


def test_gemma_4s_pieces_follow_its_merges_and_not_its_scores():
    tokens = ["<unk>", "<bos>", *"▁abc", "bc", "ab"]
    merging = {"merges": ["a b", "b c"], "scores": [0.0] * 6 + [9.0, 1.0], "bos_token_id": 1}
    ours = vocabulary.assemble(
        described(model="gemma4", tokens=tokens, add_space_prefix=False, **merging)
    )
    assert ours.encode("abc bc").tokens == ["<bos>", "ab", "c", "▁", "bc"]


@pytest.mark.parametrize(("architecture", "spaces"), [("llama", 3), ("phi3", 1)])
def test_phi_3s_special_tokens_swallow_the_spaces_after_them(architecture, spaces):
    pieces = {"tokens": ["<unk>", "<|user|>", "▁", "a"], "token_type": [2, 3, 1, 1]}
    ours = vocabulary.assemble(described(architecture, model="llama", **pieces))
    assert ours.encode("<|user|>  a").ids == [1, *[2] * spaces, 3]


@pytest.mark.parametrize(("pre", "count"), [("qwen2", 2), ("qwen35", 1)])
def test_qwen_3_5_keeps_a_combining_mark_in_its_word(pre, count):
    ours = vocabulary.assemble(described(model="gpt2", pre=pre, tokens=["a"]))
    assert len(ours.pre_tokenizer.pre_tokenize_str("कि")) == count


def test_word_pieces_are_spelt_as_bert_spells_them():
    real = tiny.word_pieces()
    tokens = real.convert_ids_to_tokens(range(len(real)))
    tokens[5:] = [x[2:] if x.startswith("##") else f"▁{x}" for x in tokens[5:]]
    ids = {"unknown_token_id": 1, "bos_token_id": 2, "seperator_token_id": 3}
    kinds = [3] * 5 + [1] * (len(tokens) - 5)
    ours = vocabulary.assemble(described(model="bert", tokens=tokens, token_type=kinds, **ids))
    for text in [*TEXTS, "the [MASK]"]:
        assert ours.encode(text).ids == real(text).input_ids


@pytest.mark.parametrize(
    ("architecture", "tokens", "kind", "ends"),
    [
        ("phi3", ["<|user|>", "<|end|>"], "CONTROL", [1]),
        ("gpt-oss", ["<|return|>", "<|end|>", "<|call|>"], "CONTROL", [0, 2]),
        ("gemma3", ["<start_of_turn>", "<end_of_turn>"], "USER_DEFINED", [1]),
        ("gemma4", ["<eos>", "<|turn>", "<turn|>", "<|tool_response>"], "NORMAL", [0, 2, 3]),
        ("llama", ["<eos>", "<|end|>"], "NORMAL", []),
    ],
)
def test_end_tokens_are_known_by_their_texts(architecture, tokens, kind, ends):
    kinds = [gguf.TokenType[kind].value] * len(tokens)
    assert vocabulary.end_tokens(described(architecture, tokens=tokens, token_type=kinds)) == ends


def test_a_files_suppressed_tokens_are_never_generated(tmp_path):
    def suppress_most(writer):
        writer.add_array("tokenizer.ggml.suppress_tokens", [*range(tiny.VOCABULARY - 1)])

    file = gguf_files.save(tiny.model(), tmp_path / "model.gguf", edit=suppress_most)
    answer = inferry.Generator(file).generate(IDS, max_tokens=3)
    assert answer.token_ids == [tiny.VOCABULARY - 1] * 3


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda to: to.add_string("general.architecture", "mamba"), "architecture = 'mamba'"),
        (lambda to: to.add_type("adapter"), "general.type = 'adapter'"),
        (lambda to: to.add_clamp_kqv(8), "clamp_kqv = 8"),
        (lambda to: to.add_pooling_type(gguf.PoolingType.RANK), "pooling_type = 4"),
        (lambda to: to.add_causal_attention(False), "causal = False"),
        (lambda to: to.add_rope_scaling_attn_factors(2), "attn_factor = 2"),
        (lambda to: to.add_uint32("prism.hadamard.version", 1), "hadamard"),
        (lambda to: to.add_head_count([6, 3]), "Every layer must have the same"),
        (lambda to: to.add_head_count([6]), "head_count doesn't fit its 2 layers"),
        (lambda to: to.add_tensor("rope_freqs.weight", np.zeros(6, "f4")), "isn't positive"),
        (lambda to: to.add_tokenizer_pre("novel"), "pre = 'novel'"),
        (lambda to: to.add_block_count(2**20), "lacks the tensors for 1048576 layers"),
        (lambda to: to.add_feed_forward_length(2**20), "but header implies"),
        (lambda to: to.add_eos_token_id(5000), "eos_token_id = 5000"),
        (lambda to: to.add_token_types([1]), "token_type doesn't fit"),
        (lambda to: to.add_token_merges(["no such"]), "Can't read the tokenizer"),
        (lambda to: to.add_tensor("blk.0.novel.weight", np.ones(3, "f4")), "no place .*novel"),
        (
            lambda to: to.add_tensor(
                "x", np.ones((1, 50), "u1"), raw_dtype=gguf.GGMLQuantizationType.IQ1_S
            ),
            "keeps 'x' as IQ1_S.*Q4_K_M",
        ),
    ],
)
def test_a_file_that_cant_be_run_truly_is_refused_by_name(edit, message, tmp_path):
    file = gguf_files.save(tiny.model(), tmp_path / "model.gguf", edit=edit)
    with pytest.raises(inferry.LoadError, match=message):
        inferry.Generator(file)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda content: content[:-100], "is cut off: it has"),
        (lambda content: content[:900], "ends within its header"),
        (lambda content: b"", "is not a GGUF file"),
        (lambda content: b"version https://git-lfs.github.com/", "Git LFS"),
        (lambda content: b"GGUF\0\0\0\3" + content[8:], "is big-endian"),
        (lambda content: content[:8] + b"\xff" * 8 + content[16:], "claims .* tensors"),
    ],
)
def test_a_damaged_file_is_named(mixed, damage, message, tmp_path):
    (file := tmp_path / "model.gguf").write_bytes(damage(mixed.read_bytes()))
    with pytest.raises(inferry.LoadError, match=message):
        inferry.Generator(file)


@pytest.fixture(scope="module", params=["llama", "gemma4_text", "qwen3_5_moe_text"])
def honest(request, mixed):
    if request.param == "llama":
        return mixed
    return gguf_files.save(tiny.model(request.param), mixed.with_name(f"{request.param}.gguf"))


@pytest.fixture(scope="module")
def places(honest):
    """Where each number of the header lies. Of a list, only the first few items count."""
    reader, found = gguf.GGUFReader(honest), []
    for field in [*reader.fields.values(), *(tensor.field for tensor in reader.tensors)]:
        ends = np.cumsum([part.nbytes for part in field.parts[:9]]) + field.offset
        found += [(end - x.nbytes, x.itemsize) for end, x in zip(ends, field.parts, strict=False)]
    return found


LIES = st.sampled_from([0, 1, 2, 3, 8, 9, 255, 2**16, 2**24, 10**8, 2**31 - 1, 2**40, 2**64 - 1])


@fuzzing(150)
@given(st.lists(st.tuples(st.integers(0, 9999), LIES), min_size=1, max_size=2))
@example([(3, 10**8)])  # the length of the first key
def test_a_lying_header_is_refused_quickly_and_cheaply_or_loads(honest, places, lies):
    content = bytearray(honest.read_bytes())
    for place, lie in lies:
        at, size = places[place % len(places)]
        content[at : at + size] = (lie % 256**size).to_bytes(size, "little")
    (file := honest.with_name("lying.gguf")).write_bytes(content)
    began = time.process_time()
    tracemalloc.start()
    try:
        with suppress(inferry.LoadError):
            inferry.Generator(file, threads=1, cache_tokens=64)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 2**26
    assert time.process_time() - began < 5


@pytest.mark.parametrize("form", ["gguf", "safetensors"])
def test_a_file_that_is_overwritten_during_a_load_fails_that_load(form, mixed, llama, tmp_path):
    if form == "gguf":
        path = file = shutil.copy(mixed, tmp_path / "model.gguf")
    else:
        path = shutil.copytree(llama, tmp_path / "model")
        file = path / "model.safetensors"
    graph = record(find_checkpoint(path))
    file.write_bytes(b"the start of another")
    with pytest.raises(inferry.LoadError, match="changed while it was being loaded"):
        graph.operations[0].table.read()


def test_a_file_is_served_by_itself_and_from_a_repository(mixed, llama, tmp_path):
    (tmp_path / "kept/1").mkdir(parents=True)
    shutil.copy(mixed, tmp_path / "kept/1/model.gguf")
    request = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 9, "temperature": 0}
    expected = inferry.Generator(mixed).chat(**request).text
    with serving(mixed, f"plain={llama}", "--model-repository", tmp_path) as served:
        for name in ("tiny", "kept"):
            assert f"{name}: Q4_K, Q6_K on " in served.banner
            answer = served.client.chat.completions.create(model=name, **request)
            assert answer.choices[0].message.content == expected
        assert "For more speed, add --precision int8" in served.banner
