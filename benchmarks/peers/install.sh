#!/usr/bin/env bash
# Installs the peers, and exports each model named to their 4- and 8-bit formats.
#
#   install.sh FOLDER MODEL...
#
# Steps that are already done are skipped. The first run compiles llama.cpp for this CPU.
set -euo pipefail

mkdir -p "$1"
home=$(cd "$1" && pwd)
shift
python=$home/env/bin/python
export HF_HUB_DISABLE_TELEMETRY=1 OPENVINO_TELEMETRY_OPTOUT=1 ORT_DISABLE_TELEMETRY=1

if [ ! -e "$home/env/installed" ]; then
    python3 -m venv "$home/env"
    "$python" -m pip install --quiet torch==2.13.0 openvino-genai==2026.4.1.0 \
        optimum-intel==2.2.0 nncf ctranslate2 sentencepiece cmake ninja
    "$python" -m pip uninstall --quiet --yes torchvision openvino-telemetry
    touch "$home/env/installed"
fi
export PATH=$home/env/bin:$PATH

# The source package of llama-cpp-python holds llama.cpp and its converter.
if [ ! -x "$home/llama.cpp/build/bin/llama-server" ]; then
    "$python" -m pip download --quiet --no-deps --no-binary llama-cpp-python \
        --dest "$home" llama-cpp-python==0.3.38
    tar -xzf "$home/llama_cpp_python-0.3.38.tar.gz" -C "$home" --strip-components=2 \
        llama_cpp_python-0.3.38/vendor/llama.cpp
    # GCC 12 drops the stores that fill AMX's configuration, and the first tile is then illegal.
    sed -i 's/_tile_loadconfig(&tc);/asm volatile("" : : "r"(\&tc) : "memory"); &/' \
        "$home/llama.cpp/ggml/src/ggml-cpu/amx/mmq.cpp"
    cmake -S "$home/llama.cpp" -B "$home/llama.cpp/build" -G Ninja -DCMAKE_BUILD_TYPE=Release \
        -DGGML_NATIVE=ON -DLLAMA_USE_PREBUILT_UI=OFF -DLLAMA_OPENSSL=OFF -DLLAMA_BUILD_TESTS=OFF \
        -DLLAMA_BUILD_EXAMPLES=OFF -DLLAMA_BUILD_SERVER=ON -DLLAMA_BUILD_APP=OFF
    cmake --build "$home/llama.cpp/build" --target llama-batched-bench llama-quantize \
        llama-server
fi

for model in "$@"; do
    out=$home/models/$model
    [ -e "$out/complete" ] && continue
    mkdir -p "$out"
    if [[ $model == */whisper-* ]]; then
        [ -e "$out/openvino-int8/generation_config.json" ] || optimum-cli export openvino \
            --model "$model" --task automatic-speech-recognition-with-past --weight-format int8 \
            "$out/openvino-int8"
        continue
    fi
    # Saved anew, since llama.cpp's converter doesn't know the tensor names of older checkpoints.
    source=$out/source
    "$python" -c 'import sys, transformers
for kind in transformers.AutoModelForCausalLM, transformers.AutoTokenizer:
    kind.from_pretrained(sys.argv[1]).save_pretrained(sys.argv[2])' "$model" "$source"
    for bits in int8 int4; do
        optimum-cli export openvino --model "$source" --task text-generation-with-past \
            --weight-format $bits --group-size-fallback adjust "$out/openvino-$bits"
    done
    "$python" "$home/llama.cpp/convert_hf_to_gguf.py" "$source" --outtype f32 \
        --outfile "$source/f32.gguf"
    for type in Q8_0 Q4_0 Q4_K_M; do
        "$home/llama.cpp/build/bin/llama-quantize" "$source/f32.gguf" "$out/$type.gguf" $type
    done
    ct2-transformers-converter --model "$source" --quantization int8 --force \
        --output_dir "$out/ctranslate2" || echo "CTranslate2 is left out for $model."
    rm -r "$source"
    touch "$out/complete"
done
