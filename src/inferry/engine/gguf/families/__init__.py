"""The families, found by a file's `general.architecture`."""

from inferry.engine.gguf.families import bert, gemma, gpt, llama, qwen3_5
from inferry.engine.gguf.families.base import Family

FAMILIES: dict[str, type[Family]] = {
    "bert": bert.Bert,
    "gemma-embedding": gemma.EmbeddingGemma,
    "gemma2": gemma.Gemma2,
    "gemma3": gemma.Gemma3,
    "gemma4": gemma.Gemma4,
    "gpt-oss": llama.GptOss,
    "gpt2": gpt.Gpt2,
    "gptneox": gpt.GptNeoX,
    "granite": llama.Granite,
    "lfm2": llama.Lfm2,
    "llama": llama.Llama,
    "modern-bert": bert.ModernBert,
    "nomic-bert": bert.NomicBert,
    "olmo2": llama.Olmo2,
    "phi3": llama.Phi3,
    "qwen2": llama.Qwen2,
    "qwen3": llama.Qwen3,
    "qwen35": qwen3_5.Qwen35,
    "qwen35moe": qwen3_5.Qwen35Moe,
    "qwen3moe": llama.Qwen3Moe,
    "smollm3": llama.SmolLm3,
}
