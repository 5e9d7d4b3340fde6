# Each target makes the environment that it needs. ARGS adds flags, as in: make test ARGS="-k resume"
PYTHON ?= python3
PEERS ?= .venv-peers

VENV ?= .venv
BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --constraint constraints.txt --editable
PYTEST := $(BIN)/python -m pytest --numprocesses auto --maxprocesses 4
# What joins Canter to other libraries, and the programs that are written on it.
INTEGRATIONS := tests/policies/test_export.py tests/policies/test_export_c.py tests/tracking tests/envs/families \
	tests/workers/test_cluster.py tests/docs tests/test_examples.py tests/test_notebook.py tests/benchmarks \
	tests/studies/test_paper_files.py tests/studies/test_learning_benchmarks.py

export ORT_DISABLE_TELEMETRY := 1
export MLFLOW_DISABLE_TELEMETRY := true
export WANDB_ERROR_REPORTING := false

.PHONY: train test test-integrations test-flatland test-package test-extras test-pythons test-oldest test-torch \
	test-cross test-simulated-gpu test-gpu conformance regression lint docs site bench

train: $(VENV)/.installed
	$(BIN)/canter train ppo CartPole-v1 $(ARGS)

# Many tests start a process, which would compile the sources again wherever Python may not write bytecode.
test: $(VENV)/.installed-dev
	$(BIN)/python -m compileall -q src
	$(PYTEST) $(addprefix --ignore=,$(INTEGRATIONS)) $(ARGS)

test-integrations: $(VENV)/.installed-dev
	$(PYTEST) $(INTEGRATIONS) $(ARGS)

# flatland-rl pins NumPy 1, so it has an environment of its own, in which the core is tested on that version too.
ON_NUMPY_1 := tests/flatland tests/core tests/experience tests/envs/codec tests/training/test_train.py
test-flatland: .venv-flatland/.installed
	.venv-flatland/bin/python -m pytest --numprocesses auto --maxprocesses 4 $(ON_NUMPY_1) $(ARGS)

test-package: $(VENV)/.installed-dev
	tests/packaging/install.sh $(BIN)/python

test-extras: $(VENV)/.installed-dev
	tests/packaging/install.sh $(BIN)/python all

# The README's two commands on another Python, which is taken from the path or else from conda-forge.
test-pythons: test-python-3.12 test-python-3.13 test-python-3.14

test-python-%:
	python$* --version || test -x .venv-conda-$*/bin/python$* || \
		micromamba create --yes --quiet --prefix ./.venv-conda-$* --channel conda-forge python=$*
	PATH="$(CURDIR)/.venv-conda-$*/bin:$$PATH" $(MAKE) train PYTHON=python$* VENV=.venv-$* ARGS="--out .venv-$*/run --restart"
	$(MAKE) test test-integrations VENV=.venv-$*

# Every lower bound in pyproject.toml, on Python 3.11: first the core's, and then the extras', which raise some of those.
OLDEST := .venv-oldest/bin/python -m
ON_OLDEST_CORE := tests/core tests/maths tests/nets tests/experience tests/data tests/analysis tests/runs \
	tests/envs/codec tests/envs/tensors tests/envs/stepping/test_envs.py tests/envs/stepping/test_workers.py \
	tests/envs/stepping/test_vector_wrappers.py tests/accel/lower tests/accel/trace tests/workers/test_pool.py \
	tests/training/test_train.py tests/training/test_reporting.py tests/training/test_console.py \
	tests/studies/test_report.py tests/cli/test_train.py tests/conformance/test_compiled.py
ON_OLDEST_EXTRAS := tests/envs/families tests/evaluation/test_recording.py tests/teams/test_training.py \
	tests/offline/test_datasets.py tests/studies/test_tune.py tests/workers/test_cluster.py tests/tracking \
	tests/policies/test_export.py tests/policies/test_export_c.py tests/accel/cpu/test_compiler.py \
	-k "not taxi and not loopback"  # Those tests need a later Gymnasium's id, and a later psutil.
test-oldest:
	$(PYTHON) -m venv --clear .venv-oldest
	$(PYTHON) tests/packaging/lower_bounds.py core > .venv-oldest/core.txt
	$(OLDEST) pip install --constraint .venv-oldest/core.txt --editable . hypothesis openpyxl pytest pytest-xdist
	$(OLDEST) pytest --numprocesses auto --maxprocesses 4 $(ON_OLDEST_CORE) $(ARGS)
	$(PYTHON) tests/packaging/lower_bounds.py extras > .venv-oldest/extras.txt
	$(OLDEST) pip install --constraint .venv-oldest/extras.txt --editable ".[all]" build hatchling
	$(OLDEST) build --no-isolation --outdir .venv-oldest/dist
	$(OLDEST) pytest --numprocesses auto --maxprocesses 4 --everything $(ON_OLDEST_EXTRAS) $(ARGS)

# The oldest and the newest PyTorch that pyproject.toml allows. Each is a download of several GB.
ON_EACH_TORCH := tests/core tests/maths tests/nets tests/experience tests/accel tests/runs tests/policies tests/fixtures tests/conformance
test-torch: test-torch-2.11 test-torch-2.14

test-torch-%:
	$(PYTHON) -m venv .venv-torch-$*
	grep -v '^torch==' constraints.txt > .venv-torch-$*/constraints.txt
	.venv-torch-$*/bin/python -m pip install --constraint .venv-torch-$*/constraints.txt "torch==$*.*" --editable ".[dev]"
	.venv-torch-$*/bin/python -m pytest --numprocesses auto --maxprocesses 4 $(ON_EACH_TORCH) $(ARGS)

# Needs Debian's gcc-aarch64-linux-gnu, libc6-dev-arm64-cross and qemu-user. Left out is what needs x86 or a fork.
ON_ARM := tests/accel/lower/test_operations.py tests/accel/lower/test_products.py tests/accel/cpu/test_programs.py \
	-k "not narrower and not forked"
test-cross: $(VENV)/.installed-dev
	$(BIN)/python -m pytest -m cross tests/accel/cpu $(ARGS)
	$(BIN)/python -m pytest --emulate-arm gcc $(ON_ARM) $(ARGS)
	$(BIN)/python -m pytest --emulate-arm clang $(ON_ARM) $(ARGS)

ON_A_GPU := tests/accel/cuda tests/experience/test_mirror.py tests/training/test_bursts.py \
	tests/training/test_devices.py tests/conformance/test_devices.py -m "gpu or cuda"
test-simulated-gpu: $(VENV)/.installed-dev
	$(BIN)/python -m pytest --simulate-gpu $(ON_A_GPU) $(ARGS)

# Every algorithm on a real GPU, Pong with a resume, and a benchmark.
PONG := $(BIN)/canter train dqn ALE/Pong-v5 --device cuda --steps 100k --replay-capacity 100k --out $(VENV)/pong
test-gpu: $(VENV)/.installed-dev
	$(BIN)/python -c "import torch; assert torch.cuda.is_available(), 'PyTorch sees no GPU: see docs/guides/gpu.md.'"
	$(BIN)/python -m pytest --everything $(ON_A_GPU) $(ARGS)
	$(PONG) --restart --stop-after-seconds 30
	$(PONG)
	$(BIN)/python benchmarks/speed/gpu.py

conformance: $(VENV)/.installed-dev
	$(PYTEST) -m "conformance or long" --everything $(ARGS)

# Trains a handful of tasks anew, and fails if learning has got worse.
regression: $(VENV)/.installed-dev
	$(BIN)/python benchmarks/learning/run.py regression --afresh $(ARGS)

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: $(VENV)/.installed
	$(BIN)/python docs/generate_settings.py
	$(BIN)/python docs/generate_keywords.py
	$(BIN)/python docs/generate_reference.py
	$(BIN)/python docs/generate_building_blocks.py
	$(BIN)/python docs/generate_names.py
	$(BIN)/python docs/generate_figures.py

site: $(VENV)/.installed-dev
	$(BIN)/mkdocs build --strict

# PEERS may name an environment of your own, which is then left as it is. ARGS=--help lists what can be chosen.
bench: $(VENV)/.installed-dev $(if $(filter .venv-peers,$(PEERS)),.venv-peers/.installed)
	$(BIN)/python benchmarks/speed/run.py --peers $(PEERS)/bin/python $(ARGS)

$(BIN)/python .venv-flatland/bin/python .venv-peers/bin/python:
	$(PYTHON) -m venv $(@:/bin/python=)

$(VENV)/.installed: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) .
	touch $@

$(VENV)/.installed-dev: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) ".[dev]"
	touch $@ $(VENV)/.installed

.venv-flatland/.installed: pyproject.toml tests/flatland/constraints.txt | .venv-flatland/bin/python
	.venv-flatland/bin/python -m pip install --constraint tests/flatland/constraints.txt --editable ".[flatland]" \
		hypothesis pytest pytest-xdist
	touch $@

.venv-peers/.installed: benchmarks/speed/peers.txt | .venv-peers/bin/python
	.venv-peers/bin/python -m pip install --requirement $<
	touch $@
