VENV := .venv
BIN := $(VENV)/bin
PYTHON ?= python3
# Python compiles the few modules that are used on their first import, which is quicker than pip's compiling them all.
PIP := $(BIN)/pip install --quiet --no-compile

# The tests start hundreds of processes, and each would compile the project anew.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-slow test-sglang test-sglang-gpu test-gpu gpu-report lint docs bench

# Each target installs no more than it needs.
$(VENV)/.base: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(PIP) --constraint constraints.txt --editable .
	touch $@

$(VENV)/.dev: $(VENV)/.base
	$(PIP) --constraint constraints.txt --editable ".[dev,harvest,higgs,speech,traces]"
	$(PIP) --no-deps speculators==0.9.0 hs-connectors==0.9.0  # it pins an older transformers
	$(PIP) --no-deps eai-sparsify==1.3.3
	$(PIP) --no-deps trl==1.21.0  # its trainer, and its copies of published chat templates
	touch $@

$(VENV)/.browser: $(VENV)/.dev
	tests/install_browser.sh $(BIN)/python
	touch $@

$(VENV)/.converter: $(VENV)/.dev tests/fetch_llama_cpp.sh
	tests/fetch_llama_cpp.sh $(BIN)/python
	touch $@

# TRL imports vLLM, though it never runs it. Only the tests of TRL have this folder on their path.
$(VENV)/.vllm: $(VENV)/.dev
	$(PIP) --no-deps --upgrade --target $(VENV)/vllm vllm==0.35.0 cbor2==6.4.0 llguidance==1.9.1 oss-harmony==0.0.12 py-cpuinfo==9.0.0 pybase64==1.6.0
	touch $@

# A real OTLP receiver. It has many dependencies, and so an environment of its own.
$(VENV)/.mlflow: $(VENV)/.base
	$(PYTHON) -m venv $(VENV)/mlflow
	$(VENV)/mlflow/bin/pip install --quiet --no-compile mlflow==3.19.0
	touch $@

# The linter of the pages' scripts and styles.
$(VENV)/.biome: $(VENV)/.base
	npm install --silent --prefix $(VENV)/biome @biomejs/biome@2.6.12
	touch $@

$(VENV)/.docs: $(VENV)/.base
	$(PIP) --constraint constraints.txt --editable ".[docs]"
	touch $@

demo: $(VENV)/.base
	$(BIN)/python examples/demo.py

# One thread a worker: threads that spin while they wait for a busy core slow every test several times over.
# Files run in their own order, since xdist's would leave those with a few long tests to one worker at the end.
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder

test: $(VENV)/.browser $(VENV)/.converter
	$(PYTEST) -m "not slow"

# Sweeps of model types, speech and image models, training, installing, long waits, and kernels for other machines.
test-slow: $(VENV)/.browser $(VENV)/.converter $(VENV)/.vllm $(VENV)/.mlflow
	$(PYTEST) -m slow

test-sglang:
	tests/sglang/run.sh

# Uses the Python on PATH, which needs the sglang and dev extras.
test-sglang-gpu:
	$(PYTHON) -m pytest -o addopts="-ra --import-mode=importlib" -m gpu tests/sglang

# Uses the Python on PATH, since a GPU machine usually comes with its own torch. Other test files need more packages.
test-gpu:
	$(PYTHON) -m pytest -m gpu tests/kernels tests/e2e/test_gpu.py
	$(PYTHON) -m benchmarks gpu

gpu-report:
	$(PYTHON) -m benchmarks gpu-report $(ARGS)

lint: $(VENV)/.dev $(VENV)/.biome
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(VENV)/biome/node_modules/.bin/biome check --error-on-warnings

# The build is strict: a broken link or anchor, or a page that the navigation lacks, fails it.
docs: $(VENV)/.docs
	$(BIN)/mkdocs build

bench: $(VENV)/.dev
	$(PIP) --constraint constraints.txt --editable ".[bench]"
	benchmarks/peers/build_llama_cpp.sh $(BIN)/python
	benchmarks/peers/build_ik_llama_cpp.sh $(BIN)/python
	$(BIN)/python -m benchmarks figures $(ARGS)
