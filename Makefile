PYTHON ?= python3
VENV ?= .venv
# Installed first, if given. For a small CPU build, pass pip the arguments that select one.
TORCH ?=
BIN := $(VENV)/bin
PYTEST := $(BIN)/pytest -n 2 --dist worksteal

.PHONY: quickstart install lint smoke test test-slow test-all test-cuda benchmark-cuda slurm test-slurm

quickstart: $(VENV)/.installed
	$(BIN)/lightning fit --config experiments/quickstart.yaml
	@echo "To use lightning and mlflow yourself: source $(BIN)/activate"

install: $(VENV)/.installed

lint: $(VENV)/.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(if $(shell command -v actionlint),actionlint)

# What a pull request runs. It needs no network, corpus or GPU.
# Naming the files spares pytest the imports of all the others.
smoke: lint
	$(PYTEST) -m smoke $(shell grep -rl --include='test_*.py' mark.smoke tests)

test: lint $(VENV)/.fp8
	$(PYTEST) -m "not slow"

test-slow: $(VENV)/.fp8
	$(PYTEST) -m slow

test-all: lint $(VENV)/.fp8
	$(PYTEST)

# The programs of the cluster that tests/slurm starts. It takes root and Debian 12.
slurm: $(VENV)/.installed
	test -d $(VENV)/slurm || tests/slurm/unpack.sh $(VENV)/slurm

test-slurm: slurm
	$(PYTEST) tests/slurm

# Leaves its figures in cuda-figures.txt. Pass BENCHMARK="--reference FILE" to time other models too.
test-cuda: export LILM_TEST_CUDA = 1
test-cuda: $(VENV)/.installed
	$(BIN)/pytest -n auto --maxprocesses 8 tests/training/test_cuda.py tests/training/test_saving.py tests/objectives/test_guarantees.py -k "cuda and not full_size"
	$(BIN)/pytest tests/model/test_decoding_cuda.py tests/speedups/test_kernels.py
	$(BIN)/pytest tests/training/test_cuda.py -k full_size
	$(if $(BENCHMARK),$(BIN)/python benchmarks/training_step.py --device cuda --batch-size 8 --steps 20 --rounds 1 $(BENCHMARK) >> cuda-figures.txt)
	@test ! -f cuda-figures.txt || cat cuda-figures.txt

# Leaves its tables in gpu-step/. Pass BENCHMARK="--reference FILE --nanochat FOLDER" for the peers.
benchmark-cuda: $(VENV)/.fp8
	-$(BIN)/python benchmarks/gpu_step.py $(BENCHMARK)
	$(BIN)/python benchmarks/decode.py --offline --device cuda --dtype bfloat16 --max-new-tokens 256 --rounds 2 > gpu-step/decode.md
	@cat gpu-step/decode.md

$(VENV)/.installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(if $(TORCH),$(BIN)/pip install --quiet $(TORCH))
	$(BIN)/pip install --quiet --editable ".[dev]"
	touch $@

# Only for those who need it: transformers imports torchao, which prints warnings on a CPU.
$(VENV)/.fp8: $(VENV)/.installed
	$(BIN)/pip install --quiet --editable ".[fp8]"
	touch $@
