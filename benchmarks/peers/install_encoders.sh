#!/usr/bin/env bash
# Installs the peers of the encoder benchmarks, and converts their models.
#
#   install_encoders.sh FOLDER
#
# They have an environment of their own, since OpenVINO's exporter holds transformers back.
set -euo pipefail

mkdir -p "$1"
home=$(cd "$1" && pwd)
env=$home/encoder-env
export HF_HUB_DISABLE_TELEMETRY=1 OPENVINO_TELEMETRY_OPTOUT=1 ORT_DISABLE_TELEMETRY=1

if [ ! -e "$env/installed" ]; then
    python3 -m venv "$env"
    "$env/bin/python" -m pip install --quiet torch==2.13.0 transformers ctranslate2 onnxruntime \
        onnx onnxscript openvino nncf faster-whisper
    "$env/bin/python" -m pip uninstall --quiet --yes openvino-telemetry
    touch "$env/installed"
fi

out=$home/models/facebook/bart-base
if [ ! -e "$out/exported" ]; then
    "$env/bin/ct2-transformers-converter" --model facebook/bart-base --quantization int8 --force \
        --output_dir "$out/ctranslate2"
    touch "$out/exported"
fi

out=$home/models/answerdotai/ModernBERT-base
if [ ! -e "$out/exported" ]; then
    mkdir -p "$out"
    "$env/bin/python" "$(dirname "$0")/export_int8.py" answerdotai/ModernBERT-base "$out"
    touch "$out/exported"
fi

out=$home/models/google/vit-base-patch16-224
if [ ! -e "$out/exported" ]; then
    mkdir -p "$out"
    "$env/bin/python" "$(dirname "$0")/export_vit.py" google/vit-base-patch16-224 "$out"
    touch "$out/exported"
fi

out=$home/models/openai/whisper-small
if [ ! -e "$out/exported" ]; then
    "$env/bin/ct2-transformers-converter" --model openai/whisper-small --quantization int8 --force \
        --copy_files tokenizer.json preprocessor_config.json --output_dir "$out"
    touch "$out/exported"
fi
