MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
MODELS ?= HuggingFaceTB/SmolLM2-135M-Instruct HuggingFaceTB/SmolLM2-1.7B-Instruct
PYTHON ?= python3
DEVICE ?= cuda
WHEELS ?= build/gpu-wheels
VENV ?= .venv
PEERS ?= $(HOME)/.cache/inferry-peers

BIN := $(abspath $(VENV))/bin
NATIVE := $(shell find native -name '*.h' -o -name '*.cpp')
export PATH := $(BIN):$(PATH)
# With ccache, the wheel, the module and the checks share their objects. For that, all of them need
# the same CMake and the same name for the compiler.
export CMAKE_CXX_COMPILER_LAUNCHER ?= $(shell command -v ccache)
export CXX
# The tests start hundreds of Pythons, and each would compile all that it imports.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: serve test lint format docs bench bench-serving bench-large bench-batching bench-tensors
.PHONY: bench-encoders bench-gpu bench-runtimes bench-spool bench-redis bench-ray bench-limits
.PHONY: bench-accuracy peers gpu-wheels gpu-check chart soak fuzz sanitize wheel check-wheel
.PHONY: check-agents bench-constraints bench-tool-calls bench-speculation bench-fairness
.PHONY: bench-long-context bench-experts bench-loading bench-images bench-speech
.PHONY: bench-chat-pictures bench-adapters bench-trees

serve: $(VENV)/built
	exec $(BIN)/inferry serve $(MODEL) --precision int8 $(ARGS)

# Three at a time, since tests spend much of their time waiting. A file's tests share their servers.
test: lint $(VENV)/triton $(VENV)/lite
	$(BIN)/pytest --numprocesses 3 --dist loadfile --no-loadscope-reorder --cov $(ARGS)

lint: $(VENV)/built $(VENV)/tools
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/clang-format --dry-run --Werror $(NATIVE)
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

format: $(VENV)/tools
	$(BIN)/ruff format
	$(BIN)/clang-format -i $(NATIVE)

docs: $(VENV)/pip
	$(BIN)/python -m pip install --quiet --group docs
	$(BIN)/mkdocs build --strict

wheel: $(VENV)/pip
	rm -f dist/inferry-*.whl
	$(BIN)/python -m pip wheel --quiet --no-deps --wheel-dir dist .

# Installs it outside the checkout, where nothing may be compiled, and serves from there.
check-wheel: wheel
	empty=$$(mktemp -d) && trap 'rm -rf "$$empty"' EXIT && \
	$(BIN)/python -m venv --without-pip "$$empty" && \
	PATH="$$empty/bin" $(BIN)/python -m pip --python "$$empty/bin/python" install --quiet \
	    --only-binary :all: dist/inferry-*.whl && \
	"$$empty/bin/python" scripts/check_install.py $(MODEL)

check-agents: $(VENV)/built $(PEERS)/agents/installed
	$(PEERS)/agents/bin/python scripts/agents/check.py $(BIN)/inferry ibm-granite/granite-4.0-350m $(ARGS)

$(PEERS)/agents/installed: scripts/agents/requirements.txt
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet --requirement $<
	touch $@

sanitize: $(VENV)/tools
	set -e; for kind in address,undefined thread; do \
	    cmake -S . -B build/$$kind -G Ninja -DINFERRY_CHECKS=ON \
	        -DCMAKE_CXX_FLAGS="-O1 -g1 -fsanitize=$$kind -fno-sanitize-recover=all"; \
	    cmake --build build/$$kind; \
	    build/$$kind/checks 300; \
	done

soak: $(VENV)/built $(VENV)/tools
	PYTHONPATH=tests:benchmarks $(BIN)/python -m soak $(ARGS)

fuzz: $(VENV)/built $(VENV)/tools
	FUZZ_EXAMPLES=5000 $(BIN)/pytest tests/fuzz \
	    tests/engine/test_gguf.py::test_a_lying_header_is_refused_quickly_and_cheaply_or_loads $(ARGS)

bench: $(VENV)/built peers
	$(BIN)/python benchmarks/generation.py $(PEERS) $(MODELS) $(ARGS)

bench-accuracy: $(VENV)/built $(VENV)/tools peers
	$(BIN)/python benchmarks/accuracy.py $(PEERS) $(MODELS)

bench-speculation: $(VENV)/built peers
	$(BIN)/python benchmarks/speculation.py $(PEERS) $(ARGS)

bench-fairness: $(VENV)/built $(VENV)/tools
	PYTHONPATH=tests $(BIN)/python benchmarks/fairness.py $(ARGS)

bench-long-context: $(VENV)/built
	$(BIN)/python benchmarks/long_context.py $(MODELS) $(ARGS)

bench-images: $(VENV)/built $(VENV)/tools
	benchmarks/peers/install_encoders.sh $(PEERS)
	$(BIN)/python benchmarks/images.py $(PEERS) $(ARGS)

bench-speech: $(VENV)/built $(VENV)/tools
	benchmarks/peers/install_encoders.sh $(PEERS)
	benchmarks/peers/install.sh $(PEERS) openai/whisper-small
	PYTHONPATH=tests $(BIN)/python benchmarks/speech.py $(PEERS) $(ARGS)

bench-chat-pictures: $(VENV)/built $(VENV)/tools
	$(BIN)/python benchmarks/chat_pictures.py $(ARGS)

bench-adapters: $(VENV)/built $(VENV)/tools
	$(BIN)/python benchmarks/adapters.py $(MODELS) $(ARGS)

bench-loading: $(VENV)/built
	$(BIN)/python benchmarks/loading.py $(ARGS)

bench-experts: $(VENV)/built $(VENV)/tools
	benchmarks/peers/install.sh $(PEERS)
	$(BIN)/python benchmarks/experts.py $(PEERS) $(ARGS)

peers:
	benchmarks/peers/install.sh $(PEERS) $(MODELS)

bench-encoders: $(VENV)/built $(VENV)/tools
	benchmarks/peers/install_encoders.sh $(PEERS)
	$(BIN)/python benchmarks/encoders.py $(PEERS) $(ARGS)

bench-runtimes: $(VENV)/built $(VENV)/tools
	$(BIN)/python benchmarks/runtimes.py $(PEERS)/resnet $(ARGS)

chart: $(VENV)/pip
	$(BIN)/python -m pip install --quiet --group bench
	$(BIN)/python benchmarks/chart.py

bench-gpu: $(VENV)/built $(VENV)/tools
	$(BIN)/python benchmarks/gpu.py $(ARGS)

# On a machine with a network: what `gpu-check` needs, besides PyTorch, transformers and a compiler.
gpu-wheels: $(VENV)/pip
	scripts/gpu_check.sh fetch $(WHEELS) $(BIN)/python

gpu-check:
	scripts/gpu_check.sh run $(WHEELS) $(PYTHON) $(DEVICE)

bench-serving: $(VENV)/built $(VENV)/tools
	$(BIN)/python benchmarks/serving.py $(ARGS)

bench-constraints: $(VENV)/built
	$(BIN)/python benchmarks/constraints.py $(ARGS)

bench-tool-calls: $(VENV)/built $(VENV)/tools
	$(BIN)/python benchmarks/tool_calls.py $(ARGS)

bench-spool: $(VENV)/built $(VENV)/tools
	$(BIN)/python benchmarks/spool.py $(ARGS)

bench-large: $(VENV)/built $(VENV)/tools
	$(BIN)/python benchmarks/large_model.py $(ARGS)

bench-batching: $(VENV)/built $(VENV)/tools
	$(BIN)/python -m pip install --quiet --group bench
	$(BIN)/python benchmarks/batching.py $(ARGS)

bench-tensors: $(VENV)/built $(VENV)/tools $(VENV)/triton $(PEERS)/servers
	PYTHONPATH=tests $(BIN)/python benchmarks/tensor_serving.py $(PEERS)/servers $(ARGS)
	PYTHONPATH=tests $(BIN)/python benchmarks/served_resnet.py

bench-trees: $(VENV)/built $(VENV)/tools
	benchmarks/peers/install_mlserver.sh $(PEERS) $(BIN)/python
	PYTHONPATH=tests $(BIN)/python benchmarks/trees.py $(PEERS)/mlserver $(ARGS)

bench-redis: $(VENV)/built $(VENV)/tools
	$(BIN)/python benchmarks/redis_workers.py

bench-ray: $(VENV)/built $(VENV)/tools
	PYTHONPATH=tests $(BIN)/python benchmarks/ray_replicas.py $(ARGS)

bench-limits: $(VENV)/built $(VENV)/tools
	PYTHONPATH=tests $(BIN)/python benchmarks/limits.py $(ARGS)

$(PEERS)/servers:
	$(PYTHON) -m venv $@
	$@/bin/python -m pip install --quiet numpy mosec==0.9.8 litserve==0.2.19

$(VENV)/pip:
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet 'pip>=25.1' cmake ninja
	touch $@

$(VENV)/built: pyproject.toml CMakeLists.txt scripts/triton_schema.py $(NATIVE) | $(VENV)/pip
	$(BIN)/python -m pip install --editable .
	touch $@

# A real Triton, to compare with. It exists only for Linux, and needs a numpy of its own.
$(VENV)/triton: | $(VENV)/pip
	$(BIN)/python -m venv --without-pip $@
	$(BIN)/python -m pip --python $@/bin/python install --quiet --no-compile --no-deps --only-binary :all: \
	    nvidia-pytriton==0.7.0 'numpy<2' || echo "The tests that need Triton will be skipped."

# Paddle Lite has a wheel only for x86-64, and for no Python after 3.10.
$(VENV)/lite: | $(VENV)/pip
	PYENV_VERSION=3.10 python3.10 -m venv $@ && $@/bin/python -m pip install --quiet --no-compile \
	    paddlelite==2.13rc0 'numpy<2' cloudpickle ml_dtypes msgspec protobuf pytest pytest-timeout \
	    || { rm -rf $@; echo "The tests that need Paddle Lite will be skipped."; }

$(VENV)/tools: pyproject.toml | $(VENV)/pip
	$(BIN)/python -m pip install --quiet --no-compile --group dev
# Its dependency is the package `tensorflow`, which would be written over `tensorflow-cpu`.
	$(BIN)/python -m pip install --quiet --no-compile --no-deps tensorflow-serving-api
	touch $@
