#!/usr/bin/env bash
# Checks Inferry on a GPU machine that has no network.
#
#   gpu_check.sh fetch WHEELS PYTHON        where there is a network: gathers a few small wheels
#   gpu_check.sh run WHEELS PYTHON DEVICE   builds, tests and times. DEVICE=cpu is a rehearsal
#
# The machine needs Python 3.12 with PyTorch, transformers, sentence-transformers, onnx,
# onnxruntime, pytest, hypothesis and cloudpickle, and a C++ compiler with CMake.
set -euo pipefail
cd "$(dirname "$0")/.."
wheels=$2 python=$3

if [ "$1" = fetch ]; then
    download=("$python" -m pip download --quiet --only-binary :all: --python-version 3.12
              --dest "$wheels")
    "${download[@]}" --platform manylinux_2_28_x86_64 --platform manylinux2014_x86_64 \
        scikit-build-core nanobind msgspec prometheus-client httpx openai coverage pytest-timeout
    "${download[@]}" --platform any --no-deps tritonclient  # for its schema alone
    exit
fi

device=$4 site=$PWD/build/gpu-site
export PYTHONPATH=$site HF_HUB_OFFLINE=1 HF_HUB_DISABLE_TELEMETRY=1 PYTHONUNBUFFERED=1
install=("$python" -m pip install --quiet --no-index --no-deps --upgrade --target "$site")
"${install[@]}" "$wheels"/*.whl
"${install[@]}" --no-build-isolation .

if [ "$device" = cpu ]; then
    sizes=(--precision fp32 --layers 1 --rounds 1)
else
    sizes=(--rounds 3)
    "$python" -c 'import torch; print(torch.cuda.get_device_name())'  # or the tests would only skip
fi
"$python" -m pytest -q tests/engine/test_torch_executor.py
"$python" -m pytest -q -k "cuda and not real" tests/engine/test_{beams,encoders,encoder_decoders}.py \
    tests/tasks/test_embedder.py
"$python" -m pytest -q -k "torch and cuda" tests/backends/test_contract.py
"$python" benchmarks/gpu.py --random-weights --device "$device" "${sizes[@]}"
echo "Passed after $SECONDS s."
