PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed

.PHONY: demo test test-all lint bench gpu notebooks docs

demo: $(INSTALLED)
	$(BIN)/mjls demo

# Tests in one file share compiled code, so each file stays on one worker.
PYTEST := $(BIN)/python -m pytest -q -n auto --maxprocesses 4 --dist loadfile

test: $(INSTALLED)
	$(PYTEST) -m "not slow"

test-all: $(INSTALLED)
	$(PYTEST)

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: $(INSTALLED)
	$(BIN)/python -m pip install --quiet --editable '.[bench]'
	$(BIN)/python -m benchmarks.compare
	$(BIN)/python -m benchmarks.speed
	$(BIN)/python -m benchmarks.interfaces
	$(BIN)/python -m benchmarks.mixtures
	$(BIN)/python -m benchmarks.lmdp
	$(BIN)/python -m benchmarks.deployment
	$(BIN)/python -m benchmarks.scaling
	$(BIN)/python -m benchmarks.reliability

# JAX_PLATFORMS makes a missing GPU an error, and the workers share its memory.
gpu: $(INSTALLED)
	$(BIN)/python -m pip install --quiet --editable '.[cuda]'
	JAX_PLATFORMS=cuda,cpu XLA_PYTHON_CLIENT_PREALLOCATE=false $(MAKE) test bench

notebooks: $(INSTALLED)
	$(BIN)/python -m pip install --quiet --editable '.[notebooks]'
	$(BIN)/jupyter nbconvert --execute --inplace --ExecutePreprocessor.record_timing=False notebooks/*.ipynb

docs: $(INSTALLED)
	$(BIN)/python -m pip install --quiet --editable '.[docs]'
	$(BIN)/mkdocs build

$(INSTALLED): pyproject.toml
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Python 3.11 or later is needed: try make PYTHON=python3.12")'
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --editable '.[dev]'
	touch $@
