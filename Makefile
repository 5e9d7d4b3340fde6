# Each target makes the environment that it needs. ARGS adds flags, as in: make test ARGS="-k resume"
PYTHON ?= python3
PEERS ?= .venv-peers

BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --constraint constraints.txt --editable
PYTEST := $(BIN)/python -m pytest --numprocesses auto --maxprocesses 4

export ORT_DISABLE_TELEMETRY := 1

.PHONY: train test test-flatland test-package test-extras test-torch conformance lint docs site bench

train: .venv/.installed
	$(BIN)/canter train ppo CartPole-v1 $(ARGS)

# Many tests start a process, which would compile the sources again wherever Python may not write bytecode.
test: .venv/.installed-dev
	$(BIN)/python -m compileall -q src
	$(PYTEST) $(ARGS)

# flatland-rl pins NumPy 1, so it has an environment of its own, in which the core is tested on that version too.
ON_NUMPY_1 := tests/flatland tests/core tests/experience tests/envs/codec tests/training/test_train.py
test-flatland: .venv-flatland/.installed
	.venv-flatland/bin/python -m pytest --numprocesses auto --maxprocesses 4 $(ON_NUMPY_1) $(ARGS)

test-package: .venv/.installed-dev
	tests/packaging/install.sh $(BIN)/python

test-extras: .venv/.installed-dev
	tests/packaging/install.sh $(BIN)/python all

# The oldest and the newest PyTorch that pyproject.toml allows. Each is a download of several GB.
ON_EACH_TORCH := tests/core tests/maths tests/nets tests/experience tests/accel tests/runs tests/policies tests/fixtures tests/conformance
test-torch: test-torch-2.11 test-torch-2.14

test-torch-%:
	$(PYTHON) -m venv .venv-torch-$*
	grep -v '^torch==' constraints.txt > .venv-torch-$*/constraints.txt
	.venv-torch-$*/bin/python -m pip install --constraint .venv-torch-$*/constraints.txt "torch==$*.*" --editable ".[dev]"
	.venv-torch-$*/bin/python -m pytest --numprocesses auto --maxprocesses 4 $(ON_EACH_TORCH) $(ARGS)

conformance: .venv/.installed-dev
	$(PYTEST) -m "conformance or long" --everything $(ARGS)

lint: .venv/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: .venv/.installed
	$(BIN)/python docs/generate_settings.py
	$(BIN)/python docs/generate_reference.py
	$(BIN)/python docs/generate_names.py

site: .venv/.installed-dev
	$(BIN)/mkdocs build --strict

# PEERS may name an environment of your own, which is then left as it is. ARGS=--help lists what can be chosen.
bench: .venv/.installed-dev $(if $(filter .venv-peers,$(PEERS)),.venv-peers/.installed)
	$(BIN)/python benchmarks/speed/run.py --peers $(PEERS)/bin/python $(ARGS)

$(BIN)/python .venv-flatland/bin/python .venv-peers/bin/python:
	$(PYTHON) -m venv $(@:/bin/python=)

.venv/.installed: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) .
	touch $@

.venv/.installed-dev: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) ".[dev]"
	touch $@ .venv/.installed

.venv-flatland/.installed: pyproject.toml tests/flatland/constraints.txt | .venv-flatland/bin/python
	.venv-flatland/bin/python -m pip install --constraint tests/flatland/constraints.txt --editable ".[flatland]" \
		hypothesis pytest pytest-xdist
	touch $@

.venv-peers/.installed: benchmarks/speed/peers.txt | .venv-peers/bin/python
	.venv-peers/bin/python -m pip install --requirement $<
	touch $@
