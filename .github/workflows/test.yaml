name: test

on:
  pull_request:
  push:
    branches: [main]

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  cpu:
    runs-on: ubuntu-latest
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - name: Install, with the CPU build of torch
        run: |
          python -m pip install --quiet uv
          uv venv --seed .venv
          uv pip install --python .venv --torch-backend cpu --editable ".[dev]"
      - name: Install llama.cpp, in which the GGUF exports are run
        run: |
          "$CONDA/bin/conda" create --yes --quiet --prefix "$RUNNER_TEMP/llama.cpp" \
            --override-channels --channel conda-forge 'llama.cpp=9222=cpu*'
      - name: Lint, types, imports and tests
        run: PATH="$PATH:$RUNNER_TEMP/llama.cpp/bin" make test
        env:
          LILM_TEST_WITH: llama-results
      - name: Smoke fit
        run: .venv/bin/lightning fit --config experiments/smoke.yaml
