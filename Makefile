# Each target makes the environment that it needs. ARGS adds flags, as in: make test ARGS="-k resume"
PYTHON ?= python3
PEERS ?= .venv-peers

BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --constraint constraints.txt --editable
PYTEST := $(BIN)/python -m pytest --numprocesses auto --maxprocesses 4

export ORT_DISABLE_TELEMETRY := 1

.PHONY: train test conformance lint docs bench

train: .venv/.installed
	$(BIN)/canter train ppo CartPole-v1 $(ARGS)

test: .venv/.installed-dev
	$(PYTEST) $(ARGS)

conformance: .venv/.installed-dev
	$(PYTEST) tests/conformance --everything $(ARGS)

lint: .venv/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: .venv/.installed
	$(BIN)/python docs/generate_settings.py

# PEERS may name an environment of your own, which is then left as it is.
bench: .venv/.installed-dev $(if $(filter .venv-peers,$(PEERS)),.venv-peers/.installed)
	$(BIN)/python benchmarks/speed/run.py --peers $(PEERS)/bin/python $(ARGS)

$(BIN)/python .venv-peers/bin/python:
	$(PYTHON) -m venv $(@:/bin/python=)

.venv/.installed: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) .
	touch $@

.venv/.installed-dev: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) ".[dev]"
	touch $@ .venv/.installed

.venv-peers/.installed: benchmarks/speed/peers.txt | .venv-peers/bin/python
	.venv-peers/bin/python -m pip install --requirement $<
	touch $@
