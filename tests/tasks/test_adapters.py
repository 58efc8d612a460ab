"""LoRA adapters against PEFT: each merged into its base, and many that share one."""

import json
import shutil
from contextlib import closing

import numpy as np
import pictures
import pytest
import tiny
import torch
import transformers
from click.testing import CliRunner

import inferry
from inferry.backends.runtime import is_model_file
from inferry.cli.check import check
from inferry.engine.hub import find_checkpoint
from inferry.engine.loading import Settings
from inferry.tasks.generation import TextGeneration

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

IDS, SOURCE = tiny.token_ids(70), tiny.token_ids(20, seed=1)
EVERYWHERE = {"target_modules": "all-linear"}
UNEVEN = {"rank_pattern": {"v_proj": 11}, "alpha_pattern": {"layers.1.self_attn.q_proj": 40}}


def sharing(base, folders, **settings):
    lora = {str(i): str(folder) for i, folder in enumerate(folders)}
    return closing(TextGeneration(find_checkpoint(base), Settings(lora=lora, **settings)))


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("llama", {**EVERYWHERE, "use_dora": True}),
        ("llama", {"target_modules": ["embed_tokens", "lm_head"]}),
        ("llama", {"modules_to_save": ["norm"], **UNEVEN}),
        ("gpt2", EVERYWHERE),
    ],
)
def test_a_folder_loads_by_itself(kind, options, tmp_path):
    tiny.save(made := tiny.model(kind), tmp_path / "base")
    adapted = tiny.save_adapter(made, tmp_path / "base", tmp_path / "adapter", **options)
    with inferry.Generator(tmp_path / "adapter", precision="fp32") as generator:
        np.testing.assert_allclose(generator.logits(IDS), tiny.logits(adapted, IDS), atol=2e-4)


@pytest.mark.parametrize(
    "options",
    [
        {"target_modules": ["embed_tokens", "q_proj"]},
        {"target_modules": ["lm_head"]},
        {"modules_to_save": ["embed_tokens"]},
    ],
)
def test_an_embedding_and_its_tied_head_are_adapted_apart(options, tmp_path):
    tiny.save(made := tiny.model(tie_word_embeddings=True), tmp_path / "base")
    adapted = tiny.save_adapter(made, tmp_path / "base", tmp_path / "adapter", **options)
    with inferry.Generator(tmp_path / "adapter", precision="fp32") as generator:
        np.testing.assert_allclose(generator.logits(IDS), tiny.logits(adapted, IDS), atol=2e-4)


def test_an_adapters_own_template_and_modules_count(llama, tmp_path):
    tiny.save_adapter(tiny.model(), llama, chat := tmp_path / "chat")
    tiny.edit_json(chat / "tokenizer_config.json", chat_template="<end><end>")
    with inferry.Generator(chat) as generator:
        assert generator.chat([{"role": "user", "content": "Hi"}], max_tokens=1).prompt_tokens == 2

    tiny.save(made := tiny.model("bert", ""), tmp_path / "base")
    adapted = tiny.save_adapter(made, tmp_path / "base", folder := tmp_path / "embedder")
    modules = [("", "Transformer"), ("1_Pooling", "Pooling")]
    listed = [{"path": path, "type": f"sentence_transformers.models.{x}"} for path, x in modules]
    (folder / "modules.json").write_text(json.dumps(listed))
    (folder / "1_Pooling").mkdir()
    tiny.edit_json(folder / "1_Pooling/config.json", pooling_mode="cls")
    expected = adapted(torch.tensor([[2, 5, 6, 3]])).last_hidden_state[:, 0].detach()
    with inferry.Embedder(folder, precision="fp32") as embedder:
        np.testing.assert_allclose(embedder.embed([[2, 5, 6, 3]]), expected, atol=1e-4)


def test_an_image_classifier_gets_new_labels(tmp_path):
    pictures.save(base := tmp_path / "base")
    names = {"id2label": dict(enumerate("abcde")), "ignore_mismatched_sizes": True}
    made = transformers.ViTForImageClassification.from_pretrained(base, **names)
    options = {**EVERYWHERE, "modules_to_save": ["classifier"]}
    adapted = tiny.save_adapter(made, base, tmp_path / "adapter", **options)
    made.config.save_pretrained(tmp_path / "adapter")
    processor, images = transformers.ViTImageProcessorPil(size=35), [pictures.picture()]
    expected = torch.tensor(pictures.reference(adapted, processor, images)[0]).softmax(0)
    with inferry.Classifier(tmp_path / "adapter", precision="fp32") as classifier:
        scores = dict(classifier.classify(images[0]))
    np.testing.assert_allclose([scores[name] for name in "abcde"], expected, atol=1e-4)


def test_a_trainers_folder_is_known_for_an_adapter(llama, tmp_path):
    tiny.save_adapter(tiny.model(), llama, tmp_path)
    torch.save({}, tmp_path / "optimizer.pt")
    assert not is_model_file(tmp_path)
    assert "generate text" in CliRunner().invoke(check, [str(tmp_path)]).output


def test_a_classifier_loads_with_its_own_head(tmp_path):
    tiny.save(tiny.model("bert", "ForPreTraining"), tmp_path / "base")
    made = transformers.BertForSequenceClassification.from_pretrained(
        tmp_path / "base", num_labels=3
    )
    adapted = tiny.save_adapter(made, tmp_path / "base", tmp_path / "adapter", task_type="SEQ_CLS")
    with inferry.Classifier(tmp_path / "adapter", precision="fp32") as classifier:
        scores = dict(classifier.classify([[2, 5, 6, 3]])[0])
    expected = torch.tensor(tiny.logits(adapted, [2, 5, 6, 3])).softmax(0)
    np.testing.assert_allclose([scores[f"LABEL_{i}"] for i in range(3)], expected, atol=1e-5)


@pytest.mark.parametrize("kind", ["llama", "gpt2", "phi3", "gpt_neox", "gemma3_text", "t5"])
def test_adapters_that_share_a_base_each_give_pefts_logits(kind, exact, tmp_path):
    sizes = {"num_attention_heads": 3} if kind == "gpt_neox" else {}
    made = tiny.model(kind, "ForSeq2SeqLM" if kind == "t5" else "ForCausalLM", **sizes)
    base, source = tiny.save(made, tmp_path / "base"), SOURCE if kind == "t5" else None
    options = {"a": EVERYWHERE, "b": {**EVERYWHERE, "r": 19, "use_rslora": True}}
    options |= {"c": UNEVEN} if kind == "llama" else {}
    references = [tiny.save_adapter(made, base, tmp_path / x, **own) for x, own in options.items()]
    with sharing(base, map(tmp_path.joinpath, options), **exact) as model:
        for view, reference in zip(
            [model, *model.adapted().values()], [made, *references], strict=True
        ):
            expected = tiny.logits(reference, IDS, source)
            np.testing.assert_allclose(view.logits(IDS, source), expected, atol=5e-4)


@pytest.fixture(scope="module")
def adapters(llama, tmp_path_factory):
    root = tmp_path_factory.mktemp("adapters")
    options = [EVERYWHERE, {"r": 3}, {"target_modules": ["gate_proj", "lm_head"]}]
    return {
        root / str(i): tiny.save_adapter(tiny.model(), llama, root / str(i), **own)
        for i, own in enumerate(options)
    }


@pytest.mark.parametrize(("precision", "most"), [("bf16", 1e-3), ("int8", 0.01), ("int4", 0.2)])
def test_a_mixed_batch_has_each_ones_own_bits_and_prefixes(precision, most, llama, adapters):
    def start(view):
        sampling = view.sampling({"max_tokens": 20, "seed": 1, "ignore_eos": True, "logprobs": 0})
        return view.start([view.encode(IDS, sampling)], sampling)

    with sharing(llama, adapters, precision=precision) as model:
        views = [model, *model.adapted().values()]
        alone = [start(view).result()[0] for view in views]
        together = [job.result()[0] for job in list(map(start, views))]
        for view, reference in zip(views[1:], adapters.values(), strict=True):
            expected = tiny.logits(reference, IDS)
            own, base = (tiny.mean_kl(expected, each.logits(IDS)) for each in (view, model))
            assert own < min(most, 0.7 * base)
        with inferry.Generator(llama, precision=precision) as plain:
            np.testing.assert_array_equal(model.logits(IDS), plain.logits(IDS))
    assert [each.cached_tokens for each in alone + together] == [0] * 4 + [64] * 4
    assert [each.logprobs for each in together] == [each.logprobs for each in alone]
    assert len({each.logprobs[0].logprob for each in alone}) == 4


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"use_dora": True}, "uses DoRA, so it can't share a base"),
        ({"modules_to_save": ["lm_head"]}, "replaces 'lm_head.weight'"),
        ({"target_modules": ["embed_tokens"]}, "changes embed_tokens.weight"),
        ({"lora_bias": True}, "lora_bias"),
    ],
)
def test_an_adapter_that_cannot_share_says_why(options, cause, llama, tmp_path):
    tiny.save_adapter(tiny.model(), llama, tmp_path, **options)
    with pytest.raises(inferry.LoadError, match=cause):
        sharing(llama, [tmp_path])


@pytest.mark.parametrize("sizes", [{"hidden_size": 48}, {"num_hidden_layers": 3}])
def test_an_adapter_of_another_model_is_refused(sizes, llama, tmp_path):
    tiny.save_adapter(tiny.model(**sizes), llama, tmp_path)
    for load in (lambda: sharing(llama, [tmp_path]), lambda: inferry.Generator(tmp_path)):
        with pytest.raises(inferry.LoadError, match="is for another model"):
            load()


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"peft_type": "IA3"}, "peft_type"),
        ({"init_lora_weights": "pissa"}, "merge_and_unload"),
        ({"base_model_name_or_path": None}, "names no base"),
        ({"base_model_name_or_path": "/no/such/folder"}, "The base of the adapter"),
        ({"alpha_pattern": {"(": 1}}, "bad alpha_pattern"),
    ],
)
def test_a_config_that_cannot_be_followed_is_refused(changes, cause, adapters, tmp_path):
    shutil.copytree(next(iter(adapters)), tmp_path, dirs_exist_ok=True)
    tiny.edit_json(tmp_path / "adapter_config.json", **changes)
    with pytest.raises(inferry.LoadError, match=cause):
        inferry.Generator(tmp_path)


def test_an_adapter_in_its_bases_folder_is_applied(llama, adapters, tmp_path):
    folder, reference = next(iter(adapters.items()))
    for each in (llama, folder):
        shutil.copytree(each, tmp_path, dirs_exist_ok=True)
    tiny.edit_json(tmp_path / "adapter_config.json", base_model_name_or_path="/moved")
    with inferry.Generator(tmp_path, precision="fp32") as generator:
        np.testing.assert_allclose(generator.logits(IDS), tiny.logits(reference, IDS), atol=2e-4)
