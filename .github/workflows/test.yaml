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
      - name: Lint, types, imports and tests
        run: make test
      - name: Smoke fit
        run: .venv/bin/lightning fit --config experiments/smoke.yaml
