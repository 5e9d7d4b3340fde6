# This workflow has never run. It is checked with actionlint, and docs/reference/installing.md says what has been run.
name: Tests

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

env:
  ORT_DISABLE_TELEMETRY: "1"
  MLFLOW_DISABLE_TELEMETRY: "true"
  WANDB_ERROR_REPORTING: "false"

jobs:
  everything:
    name: Linters, cross-compilers and all tests
    runs-on: ubuntu-24.04
    container: python:3.11-bookworm
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v4
      - run: .ci/run

  platforms:
    name: ${{ matrix.os }}, Python ${{ matrix.python }}
    runs-on: ${{ matrix.os }}
    timeout-minutes: 60
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-24.04, ubuntu-24.04-arm, macos-15, windows-2025]
        python: ["3.11", "3.12", "3.13", "3.14"]
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - run: pip install uv
      - run: uv pip install --system --torch-backend cpu --constraint constraints.txt --editable ".[dev]"
      - run: canter train ppo CartPole-v1 --compile on --threads 2
      - name: Test
        if: runner.os != 'Windows'
        run: pytest --numprocesses auto
      - name: Test what needs no POSIX signals or shell
        if: runner.os == 'Windows'
        run: >-
          pytest --numprocesses auto tests/accel/lower tests/maths tests/nets tests/experience tests/envs/codec
          tests/training/test_train.py tests/conformance
      - run: pytest --everything tests/workers/test_ctrl_c.py
