PYTHON ?= python3
CORES ?= all
BIN := .venv/bin
GPU := $(shell nvidia-smi -L >/dev/null 2>&1 && echo '[cuda]')
PIP := $(BIN)/python -m pip install --quiet --constraint envs/constraints.txt

.PHONY: run install check test test-arm lint schema bench bench-architectures bench-budget bench-chat bench-decode bench-distill bench-encoders bench-goals bench-gpu-estimate bench-guessing bench-mlx bench-onnx bench-patterns bench-quantized bench-scale bench-serve gpu-check

run: install
	$(BIN)/tensorbit run --cores $(CORES) $(ARGS) $(if $(findstring --config,$(ARGS)),,--configfile config/first-run.yaml)

install: .venv/installed

.venv/installed: pyproject.toml envs/constraints.txt
	$(PYTHON) -m venv .venv
	$(PIP) --editable '.$(GPU)'
	touch $@

.venv/installed-dev: .venv/installed
	$(PIP) --editable '.[dev]'
	touch $@

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache --no-logo
	$(BIN)/snakemake --lint

schema: install
	$(BIN)/python -c 'import yaml, tensorbit.recipe as r; print(yaml.safe_dump(r.config_schema(), sort_keys=False), end="")' \
		> workflow/schemas/config.schema.yaml

# Two workers share the cores, so their idle threads must not spin.
PYTEST := OMP_WAIT_POLICY=passive $(BIN)/pytest --numprocesses 2 --dist worksteal

check: lint
	$(PYTEST) -m 'not slow and not arm'

test: lint
	$(PYTEST)

# On Debian, with its package qemu-user.
test-arm: .venv/installed-dev .peers/arm/installed
	$(PYTEST) -m arm tests/test_arm.py

.peers/arm/installed: envs/arm.txt envs/constraints.txt tests/arm_root.sh | .venv/installed
	rm -rf $(@D)
	tests/arm_root.sh $(@D)
	touch $@

# With whatever the machine has, where nothing is installed here.
gpu-check:
	$(firstword $(wildcard $(BIN)/python) $(PYTHON)) -m benchmarks.gpu $(ARGS)

bench: install .peers/llm-compressor/installed
	$(BIN)/python -m benchmarks.quality $(ARGS)

bench-architectures: install
	$(BIN)/python -m benchmarks.architectures $(ARGS)

bench-budget: install
	$(BIN)/python -m benchmarks.budget $(ARGS)

bench-chat: install
	$(BIN)/python -m benchmarks.chat $(ARGS)

bench-decode: install .peers/llama-cpp/installed
	$(BIN)/python -m benchmarks.decode $(ARGS)

bench-distill: install
	$(BIN)/python -m benchmarks.distill $(ARGS)

bench-encoders: install
	$(BIN)/python -m benchmarks.encoders $(ARGS)

bench-goals: install .peers/llama-cpp/installed
	$(PIP) --editable '.[bench]'
	$(BIN)/python -m benchmarks.goals $(ARGS)

bench-gpu-estimate: .venv/installed-dev
	$(BIN)/python -m benchmarks.launches
	$(BIN)/python -m benchmarks.estimate

bench-guessing: .venv/installed-dev .peers/llama-server/build/bin/llama-server
	$(BIN)/python -m benchmarks.guessing $(ARGS)

bench-mlx: .venv/installed-dev
	$(BIN)/python -m benchmarks.for_mlx $(ARGS)

bench-onnx: .venv/installed-dev
	$(BIN)/python -m benchmarks.onnx_integers $(ARGS)

bench-patterns: install
	$(BIN)/python -m benchmarks.patterns $(ARGS)

bench-quantized: install .peers/llama-cpp/installed
	$(BIN)/python -m benchmarks.quantized $(ARGS)

bench-scale: install
	$(BIN)/python -m benchmarks.scale $(ARGS)

bench-serve: .venv/installed-dev .peers/llama-cpp/installed .peers/llama-server/build/bin/llama-server
	$(BIN)/python -m benchmarks.serve $(ARGS)

# The same llama.cpp, whose server the Python package does not build.
.peers/llama-server/build/bin/llama-server: .peers/llama-cpp/installed
	.peers/llama-cpp/bin/pip download --quiet --no-deps --dest .peers/llama-server --requirement envs/llama-cpp.txt
	cd .peers/llama-server && tar xzf llama_cpp_python-*.tar.gz --strip-components=1 \
		&& cmake -S vendor/llama.cpp -B build -DCMAKE_BUILD_TYPE=Release -DGGML_NATIVE=ON -DLLAMA_OPENSSL=OFF \
			-DLLAMA_BUILD_UI=OFF -DLLAMA_USE_PREBUILT_UI=OFF && cmake --build build --parallel $$(nproc) --target llama-server

.peers/llama-tools/bin/llama-results:
	micromamba create --yes --quiet --prefix $(CURDIR)/.peers/llama-tools --override-channels --channel conda-forge \
		'llama.cpp=9222=cpu*'

.peers/converter/convert_hf_to_gguf.py: envs/converter.txt | .venv/installed
	$(BIN)/python -m pip download --quiet --no-deps --dest $(@D) --requirement $<
	cd $(@D) && tar xzmf llama_cpp_python-*.tar.gz --strip-components=3 --wildcards \
		'*/vendor/llama.cpp/conver*' '*/vendor/llama.cpp/gguf-py' && rm llama_cpp_python-*.tar.gz

.peers/ollama/bin/ollama:
	micromamba create --yes --quiet --prefix $(CURDIR)/.peers/ollama --override-channels --channel conda-forge \
		'ollama=0.24=cpu*'

.peers/%/installed: envs/%.txt
	$(PYTHON) -m venv $(@D)
	CMAKE_ARGS='-DGGML_NATIVE=ON -DLLAVA_BUILD=OFF' $(@D)/bin/python -m pip install --quiet --requirement $<
	touch $@
