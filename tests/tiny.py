"""Small random-weight checkpoints, made and saved by transformers."""

from functools import cache
from pathlib import Path

import tokenizers
import torch
import transformers

PROSE = (Path(__file__).parent / "data/prose.txt").read_text()
SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
GPT2 = "openai-community/gpt2"
VOCABULARY = 331
CHAT_TEMPLATE = (
    "{% for m in messages %}<{{ m.role }}>{{ m.content }}{{ eos_token }}{% endfor %}<assistant>"
)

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


def model(kind="llama", **settings):
    sizes = _GPT if kind.startswith("gpt") else _LLAMA
    settings = {"vocab_size": VOCABULARY, "bos_token_id": 0, "eos_token_id": 0, **sizes, **settings}
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **settings)
    made = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    with torch.no_grad():  # as initialised, biases are 0 and norms are 1, which hides mistakes
        for name, parameter in made.named_parameters():
            is_gain = parameter.ndim == 1 and name.endswith("weight")
            parameter.normal_(float(is_gain), 0.15)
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


def save(made, folder, **options):
    made.save_pretrained(folder, **options)
    tokenizer().save_pretrained(folder)
    return folder


@torch.no_grad()
def logits(made, ids):
    return made(torch.tensor([ids])).logits[0].float().numpy()


def token_ids(count, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return torch.randint(1, VOCABULARY, (count,), generator=generator).tolist()
