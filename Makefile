PYTHON ?= python3
VENV ?= .venv
# Installed first, if given. For a small CPU build, pass pip the arguments that select one.
TORCH ?=
BIN := $(VENV)/bin

.PHONY: quickstart install lint test test-slow test-cuda

quickstart: $(VENV)/.installed
	$(BIN)/lightning fit --config experiments/quickstart.yaml
	@echo "To use lightning and mlflow yourself: source $(BIN)/activate"

install: $(VENV)/.installed

lint: $(VENV)/.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

test: lint
	$(BIN)/pytest -n 2 -m "not slow"

test-slow: $(VENV)/.installed
	$(BIN)/pytest -n 2 -m slow

# Pass BENCHMARK="--reference FILE" to time the reference model too.
test-cuda: $(VENV)/.installed
	$(BIN)/pytest tests/training/test_cuda.py
	$(BIN)/python benchmarks/training_step.py --device cuda --batch-size 8 --steps 20 $(BENCHMARK)

$(VENV)/.installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(if $(TORCH),$(BIN)/pip install --quiet $(TORCH))
	$(BIN)/pip install --quiet --editable ".[dev]"
	touch $@
