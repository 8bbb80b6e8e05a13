MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
ARGS ?=
PYTHON ?= python3

COMMANDS := chat detect ablate attend explain trace edit position verify
BIN := .venv/bin
READY := .venv/.ready
# The GPU targets use the machine's own Python and packages, so that they run with no network.
BARE := PYTHONPATH=$(CURDIR):$(CURDIR)/kernels $(PYTHON)

.PHONY: help setup $(COMMANDS) test lint test-wheel bench bench-analyses test-gpu bench-gpu

help:
	@echo 'make COMMAND [MODEL=name] [ARGS="--flag value"], with one of: $(COMMANDS)'
	@echo 'make test | lint | test-wheel | bench | bench-analyses | test-gpu | bench-gpu [ARGS=...]'

setup: $(READY)

$(READY): pyproject.toml constraints.txt
	@echo 'Setting up .venv' >&2
	@$(PYTHON) -m venv .venv
	@$(BIN)/python -m pip install --constraint constraints.txt --editable '.[dev]' >&2
	@touch $@

$(COMMANDS): $(READY)
	@$(BIN)/python -m minillm $@ --model "$(MODEL)" $(ARGS)

test: $(READY)
	$(BIN)/python -m pytest $(ARGS)

lint: $(READY)
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

test-wheel: $(READY)
	$(BIN)/python -m pytest -m install tests/test_install.py $(ARGS)

bench: $(READY)
	$(BIN)/python -m scripts.bench $(ARGS)

bench-analyses: $(READY)
	$(BIN)/python -m scripts.bench_analyses $(ARGS)

test-gpu:
	$(BARE) -c 'import sys, torch; sys.exit(0 if torch.cuda.is_available() else "error: torch finds no GPU")'
	$(BARE) -m pytest -m "not hub" tests/kernels tests/model tests/decoding -k "not cpu" $(ARGS)

bench-gpu:
	$(BARE) -m scripts.bench_gpu $(ARGS)
