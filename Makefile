PYTHON ?= python3
# The versions that the tests and the docs' figures were run with.
TORCH ?= torch==2.13.0
TRANSFORMERS ?= transformers==5.27.1; python_version >= '3.11'
OLDEST_TRANSFORMERS := transformers==5.5.4
# Most image processors need torchvision, which needs a torch of its own build.
VISION ?= torch==2.14.1 torchvision==0.29.1
BIN := .venv/bin
PYTEST = OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist worksteal

.PHONY: demo test test-slow test-sweeps test-all test-oldest test-vision test-cluster test-gpu lint format docs

demo: .venv/installed
	$(BIN)/padwise check HuggingFaceTB/SmolLM2-135M-Instruct examples/chats.jsonl --run

test: .venv/installed
	$(PYTEST) -m "not slow and not thorough and not vision"

test-slow: .venv/installed
	$(PYTEST) -m "(thorough or slow) and not sweep and not vision and not cluster"

test-sweeps: .venv/installed
	$(PYTEST) -m sweep

test-all: test test-slow test-oldest test-sweeps test-vision

test-oldest: BIN := .venv-oldest/bin
test-oldest: .venv-oldest/installed
	$(PYTEST) -m "not slow and not vision"

test-vision: BIN := .venv-vision/bin
test-vision: .venv-vision/installed
	$(PYTEST) -m vision $(shell find tests -name test_images.py)

test-cluster: .venv/installed
	$(BIN)/pytest -m cluster tests/cluster

test-gpu: .venv/installed
	$(BIN)/python -c "import sys, torch; torch.cuda.is_available() or sys.exit('This torch finds no CUDA device.')"
	HF_HUB_OFFLINE=1 $(PYTEST) -m cuda tests/cuda tests/runtime
	$(BIN)/python benchmarks/gpu.py

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

format: .venv/installed
	$(BIN)/ruff check --fix .
	$(BIN)/ruff format .

docs: .venv/installed
	$(BIN)/python -m padwise.audit.report.manual > docs/rules.md

.venv/installed: PIN := $(TRANSFORMERS)
.venv-oldest/installed: PIN := $(OLDEST_TRANSFORMERS)
.venv/installed .venv-oldest/installed: pyproject.toml
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet "$(TORCH)"
	$(@D)/bin/pip install --quiet --editable ".[dev]" "$(PIN)"
	touch $@

.venv-vision/installed: pyproject.toml
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet --no-compile $(VISION)
	$(@D)/bin/pip install --quiet --no-compile --editable ".[torch,images]" hypothesis num2words pytest-xdist "$(TRANSFORMERS)"
	touch $@
