"""What this machine offers, and what it lacks."""

import os
import platform
from pathlib import Path

from inferry.backends import catalog, store
from inferry.backends.base import Options
from inferry.core.machine import gpu_count, memory_budget, processor, thread_budget

# Those that change how fast a model runs, by Linux's names.
_FEATURES = (
    *("avx2", "fma", "f16c", "avx_vnni", "avx512f", "avx512_vnni", "avx512_bf16", "avx512_fp16"),
    *("amx_bf16", "amx_int8", "asimd", "asimdhp", "asimddp", "i8mm", "bf16", "sve", "sve2"),
)
_PACKAGES = {
    "onnxruntime": ("onnxruntime-gpu", "onnxruntime-cann", "onnxruntime"),
    "tensorflow": ("tensorflow", "tensorflow-cpu"),
    "xgboost": ("xgboost", "xgboost-cpu"),
    "sklearn": ("scikit-learn",),
    "paddle": ("paddlepaddle-gpu", "paddlepaddle"),
}


def machine() -> dict[str, str]:
    cpu = processor()
    features = [name for name in _FEATURES if name in cpu["features"].split()]
    npus = len(list(Path("/dev").glob("davinci[0-9]*")))
    devices = [f"cuda:{n}" for n in range(gpu_count())] + [f"ascend:{n}" for n in range(npus)]
    return {
        "Python": f"{platform.python_version()} on {platform.system()} {platform.machine()}",
        "CPU": cpu["name"],
        "Features": " ".join(features) or "none found",
        "Threads": f"{thread_budget()} of {os.cpu_count()}, by affinity and quota",
        "Memory": f"{memory_budget() / 2**30:.1f} GiB",
        "Devices": ", ".join(["cpu", *devices]),
        "Cache": str(store.folder(Options()).parent),
    }


def backends() -> dict[str, str]:
    """No library is imported, so this works where one is broken."""
    return {entry.name: _standing(entry) for entry in catalog.entries()}


def _standing(entry: catalog.Entry) -> str:
    if lack := catalog.lack(entry):
        return f"missing: {lack}"
    module = next(iter(entry.modules), entry.name)
    builds = {name: store.version_of(name) for name in _PACKAGES.get(module, [module])}
    found = next((f"{name} {version}" for name, version in builds.items() if version), "installed")
    formats = [kind.value for kind in catalog.formats(entry) if not catalog.lack(entry, kind)]
    return f"{found}; reads {', '.join(formats)}"
