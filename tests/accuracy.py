"""How far each precision may be from transformers in float32, on real weights.

A bound is about twice what was measured, and less for int4. AVX2 has bounds of its own, since it
keeps bf16 in finer integers, and rounds int8 more coarsely.
"""

from inferry.engine.executors.instruction_sets import instruction_set

PRECISIONS = ("fp32", "bf16", "int8", "int4")
# For those four, and then for AVX2's bf16 and int8.
_BOUNDS = {
    # The mean KL divergence.
    "HuggingFaceTB/SmolLM2-135M-Instruct": (1e-10, 4e-4, 8e-3, 0.045, 7e-6, 1e-2),
    "openai-community/gpt2": (3e-9, 2e-4, 3e-3, 0.035, 3e-6, 3.5e-3),
    "facebook/bart-base": (1e-10, 2e-5, 3e-4, 0.006, 3e-7, 5e-4),
    "google/flan-t5-small": (1e-10, 4e-5, 6e-4, 0.007, 1e-6, 1e-3),
    # One less the least cosine.
    "sentence-transformers/all-MiniLM-L6-v2": (1e-6, 6e-5, 2.2e-3, 0.035, 5e-6, 2.4e-3),
}


def check(name, precision, error):
    bounds = dict(zip(PRECISIONS, _BOUNDS[name], strict=False))
    if instruction_set() == "avx2":
        bounds["bf16"], bounds["int8"] = _BOUNDS[name][4:]
    print(f"{name} {precision}: {error:.1e}")
    assert error < bounds[precision]
