"""Small random-weight checkpoints, made and saved by transformers."""

import copy
import json
from functools import cache
from pathlib import Path

import tokenizers
import torch
import transformers
from safetensors.torch import save_file

PROSE = (Path(__file__).parent / "data/prose.txt").read_text()
SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
GPT2 = "openai-community/gpt2"
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
VOCABULARY = 331
CHAT_TEMPLATE = (
    "{% for m in messages %}<{{ m.role }}>{{ m.content }}{{ eos_token }}{% endfor %}<assistant>"
)
LLAMA3 = {
    "rope_type": "llama3",
    "rope_theta": 5e5,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
GRANITE = {"embedding_multiplier": 3.0, "attention_multiplier": 0.2, "residual_multiplier": 0.4}
GRANITE |= {"logits_scaling": 1.5, "rms_norm_eps": 0.01}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}

# No size is a multiple of a vector, a panel or a block.
_LLAMA = {
    "hidden_size": 72,
    "intermediate_size": 100,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "max_position_embeddings": 256,
}
_GPT = {"n_embd": 72, "n_layer": 2, "n_head": 3, "n_positions": 256}
_BERT = {name: size for name, size in _LLAMA.items() if name != "num_key_value_heads"}
BART = {"d_model": 72, "max_position_embeddings": 256, "forced_eos_token_id": None}
BART |= {"encoder_layers": 2, "encoder_attention_heads": 6, "encoder_ffn_dim": 100}
BART |= {"decoder_layers": 3, "decoder_attention_heads": 3, "decoder_ffn_dim": 90}
_T5 = {"d_model": 72, "d_kv": 20, "d_ff": 100, "num_heads": 3, "num_layers": 2}
GEMMA = {"head_dim": 20, "query_pre_attn_scalar": 90, "sliding_window": 37}
GEMMA |= {"layer_types": ["sliding_attention", "full_attention"]}
_MODERN_TOKENS = {"pad_token_id": 1, "cls_token_id": 2, "sep_token_id": 3}
_EXPERTS = {"num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 41}
_MIXTRAL = {**_LLAMA, "num_local_experts": 5, "num_experts_per_tok": 2}
_GEMMA4 = {"head_dim": 12, "global_head_dim": 40, "sliding_window": 37, "num_hidden_layers": 4}
_GEMMA4 |= {"hidden_size_per_layer_input": 10, "vocab_size_per_layer_input": VOCABULARY}
_GEMMA4 |= {"layer_types": GEMMA["layer_types"] * 2, "num_kv_shared_layers": 2}
_DELTA = {"linear_key_head_dim": 10, "linear_num_key_heads": 2, "head_dim": 24}
_DELTA |= {"linear_value_head_dim": 18, "linear_num_value_heads": 4, "num_hidden_layers": 3}
_DELTA |= {"layer_types": ["linear_attention", "full_attention", "linear_attention"]}
_DEBERTA = {"relative_attention": True, "pos_att_type": "p2c|c2p", "position_buckets": 32}
_DEBERTA |= {"norm_rel_ebd": "layer_norm", "share_att_key": True, "position_biased_input": False}
_SIZES = {
    "gemma2": {**_LLAMA, **GEMMA, "attn_logit_softcapping": 1.5, "final_logit_softcapping": 4.0},
    "gemma4_text": {**_LLAMA, **_GEMMA4},
    "mixtral": _MIXTRAL,
    "gpt_oss": {**_MIXTRAL, "head_dim": 20, "sliding_window": 37, "rope_parameters": YARN},
    "qwen3_moe": {**_LLAMA, **_EXPERTS},
    "lfm2": {**_LLAMA, "num_hidden_layers": 3, "full_attn_idxs": [1], "block_multiple_of": 7},
    "qwen3_5_text": {**_LLAMA, **_DELTA},
    "qwen3_5_moe_text": {**_LLAMA, **_DELTA, **_EXPERTS, "shared_expert_intermediate_size": 50},
    "albert": {**_BERT, "embedding_size": 20, "num_hidden_layers": 3},
    "deberta-v2": {**_BERT, **_DEBERTA},
    **dict.fromkeys(["nomic_bert", "gte"], _BERT),
    "gpt2": _GPT,
    "gptj": _GPT,
    **dict.fromkeys(["bert", "ernie", "roberta", "xlm-roberta", "mpnet", "gpt_neox"], _BERT),
    **{kind: {**_LLAMA, "pad_token_id": 1} for kind in ("phi3", "smollm3", "olmo2")},
    "gemma3_text": {**_LLAMA, **GEMMA},
    "modernbert": {**_BERT, "num_hidden_layers": 4, "local_attention": 20, **_MODERN_TOKENS},
    "distilbert": {"dim": 72, "hidden_dim": 100, "n_layers": 2, "n_heads": 6},
    "bart": {**BART, "decoder_start_token_id": 2},
    "t5": {**_T5, "num_decoder_layers": 3, "decoder_start_token_id": 2},
}


def model(kind="llama", head="ForCausalLM", **settings):
    """`head` ends the name of the class that builds it: AutoModelForCausalLM."""
    sizes = _SIZES.get(kind, _LLAMA)
    settings = {"vocab_size": VOCABULARY, "bos_token_id": 0, "eos_token_id": 0, **sizes, **settings}
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **settings)
    made = getattr(transformers, f"AutoModel{head}").from_config(
        config, attn_implementation="eager", experts_implementation="eager"
    )
    with torch.no_grad():  # as initialised, biases are 0 and norms are 1, which hides mistakes
        scalars = [(name, x) for name, x in made.named_buffers() if name.endswith("layer_scalar")]
        for name, parameter in [*made.named_parameters(), *scalars]:
            is_gain = parameter.ndim == 1 and name.endswith(("weight", "scale", "scalar"))
            parameter.normal_(float(is_gain and bool(parameter.any())), 0.15)
            if kind == "gpt_oss" and name.endswith("gate_up_proj_bias"):
                parameter *= 25  # so that some are clamped
            elif kind == "gpt_oss" and name.endswith("down_proj"):
                parameter /= 10
    return made.eval()


@cache
def tokenizer():
    """Byte-level, with few merges: a random model's text is full of split and broken characters."""
    trained = tokenizers.ByteLevelBPETokenizer()
    trained.train_from_iterator([PROSE], VOCABULARY, special_tokens=["<end>"], show_progress=False)
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizers.Tokenizer.from_str(trained.to_str()),
        eos_token="<end>",
        chat_template=CHAT_TEMPLATE,
    )


@cache
def word_pieces():
    """BERT's kind, with letters, a few words, and some Chinese."""
    letters = [*"abcdefghijklmnopqrstuvwxyz"]
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "the", "ferry", *".,渡船很好"]
    words += letters + [f"##{letter}" for letter in letters]
    return transformers.BertTokenizer(vocab={word: i for i, word in enumerate(words)})


def save(made, folder, **options):
    made.save_pretrained(folder, **options)
    is_bert = made.config.model_type in ("bert", "distilbert", "ernie")
    (word_pieces() if is_bert else tokenizer()).save_pretrained(folder)
    return folder


def save_adapter(made, base, folder, **options):
    """Returns a copy of the model with a random LoRA adapter. `base` is the model's folder."""
    import peft

    torch.manual_seed(len(folder.name) + ord(folder.name[-1]))
    adapted = peft.get_peft_model(copy.deepcopy(made), peft.LoraConfig(**options))
    with torch.no_grad():
        for parameter in (each for each in adapted.parameters() if each.requires_grad):
            parameter += 0.08 * torch.randn_like(parameter)
    adapted.save_pretrained(folder, save_embedding_layers=False)
    edit_json(folder / "adapter_config.json", base_model_name_or_path=str(base))
    return adapted.eval()


def save_as_text_part(made, folder, kind, *other_parts):
    """As if it were part of a multimodal model, whose other parts have a tensor each."""
    tensors = {
        name.replace("model.", "model.language_model.", 1): tensor.clone()
        for name, tensor in made.state_dict().items()
    }
    tensors |= {f"model.{part}weight": torch.ones(2) for part in other_parts}
    save_file(tensors, folder / "model.safetensors")
    made.config.save_pretrained(folder)
    text = json.loads((folder / "config.json").read_text())
    config = {
        "model_type": kind,
        "architectures": ["ForConditionalGeneration"],
        "text_config": text,
    }
    (folder / "config.json").write_text(json.dumps(config))


@torch.no_grad()
def logits(made, ids, source=None):
    if source:
        inputs = {"input_ids": torch.tensor([source]), "decoder_input_ids": torch.tensor([ids])}
        return made(**inputs).logits[0].float().numpy()
    return made(torch.tensor([ids])).logits[0].float().numpy()


def mean_kl(expected, actual):
    p, q = (torch.from_numpy(each).double().log_softmax(-1) for each in (expected, actual))
    return float((p.exp() * (p - q)).sum(-1).mean())


def edit_json(file, **changes):
    fields = json.loads(file.read_text()) if file.exists() else {}
    file.write_text(json.dumps(fields | changes))


def token_ids(count, seed=0, least=1):
    generator = torch.Generator().manual_seed(seed)
    return torch.randint(least, VOCABULARY, (count,), generator=generator).tolist()
