name: test

on:
  pull_request:
  push:
    branches: [main]
  schedule:
    - cron: "17 3 * * *"
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.event_name }}-${{ github.ref }}
  cancel-in-progress: true

# In each job, a test that skips fails unless LILM_TEST_MAY_SKIP matches its reason.
jobs:
  smoke:
    if: github.event_name == 'pull_request'
    runs-on: ubuntu-latest
    timeout-minutes: 15
    steps:
      - uses: actions/checkout@v4
      - uses: ./.github/actions/install
      - run: make smoke
        env:
          LILM_TEST_MAY_SKIP: ""

  everything:
    if: github.event_name != 'pull_request'
    runs-on: ubuntu-latest
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v4
      - uses: ./.github/actions/install
      - name: Install llama.cpp and Ollama, which run the GGUF exports, and actionlint
        run: |
          for package in 'llama.cpp=9222=cpu*' 'ollama=0.24=cpu*' 'actionlint=1.7'; do
            "$CONDA/bin/conda" create --yes --quiet --prefix "$RUNNER_TEMP/tools/${package%%=*}" \
              --override-channels --channel conda-forge "$package"
          done
      - name: Put the runner's own ChromeDriver on the PATH, for the test of MLflow's pages
        run: |
          google-chrome --version
          "$CHROMEWEBDRIVER/chromedriver" --version
          echo "$CHROMEWEBDRIVER" >> "$GITHUB_PATH"
      - name: Lint, and all tests that a CPU can run
        run: |
          for folder in "$RUNNER_TEMP"/tools/*/bin; do PATH="$PATH:$folder"; done
          make test-all
        env:
          LILM_TEST_MAY_SKIP: cuda|bf16|SLURM cannot start

  slurm:
    if: github.event_name != 'pull_request'
    runs-on: ubuntu-latest
    timeout-minutes: 30
    # The cluster needs Debian 12, and the right to make namespaces.
    container:
      image: python:3.11-bookworm
      options: --privileged
    steps:
      - uses: actions/checkout@v4
      - uses: ./.github/actions/install
      - run: make test-slurm
        env:
          LILM_TEST_MAY_SKIP: ""

  # Set the repository variable CUDA_RUNNER to the label of a runner with an Ampere or newer GPU.
  # Pull requests never run there, since they could run anything on it.
  cuda:
    if: github.event_name != 'pull_request' && vars.CUDA_RUNNER != ''
    runs-on: ${{ vars.CUDA_RUNNER }}
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
      - uses: ./.github/actions/install
        with:
          torch: auto
      - run: make test-cuda
        env:
          LILM_TEST_MAY_SKIP: ""
