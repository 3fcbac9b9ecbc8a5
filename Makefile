PYTHON ?= python3
# The versions that the tests and the docs' figures were run with.
TORCH ?= torch==2.13.0
TRANSFORMERS ?= transformers==5.27.1; python_version >= '3.11'
OLDEST_TRANSFORMERS := transformers==5.5.4
BIN := .venv/bin
PYTEST = OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist worksteal

.PHONY: demo test test-all test-oldest test-gpu lint format docs

demo: .venv/installed
	$(BIN)/padwise check HuggingFaceTB/SmolLM2-135M-Instruct examples/chats.jsonl --run

test: .venv/installed
	$(PYTEST) -m "not slow and not thorough"

test-all: test
	$(PYTEST) -m "thorough and not slow"
	$(PYTEST) -m slow --no-fork
	$(MAKE) test-oldest

test-oldest: BIN := .venv-oldest/bin
test-oldest: .venv-oldest/installed
	$(PYTEST) -m "not slow"

test-gpu: .venv/installed
	$(BIN)/python -c "import sys, torch; torch.cuda.is_available() or sys.exit('This torch finds no CUDA device.')"
	HF_HUB_OFFLINE=1 $(BIN)/pytest -m cuda tests/runtime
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
