PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
# What the tests are run with, unless .venv has a PyTorch already.
TORCH ?= torch==2.13.0

.PHONY: cuda-extra demo test test-long test-install test-gpu test-planner test-faults lint

demo: $(VENV)/installed-examples cuda-extra
	$(BIN)/python examples/vad.py

test: $(VENV)/installed-test cuda-extra
	$(BIN)/python -m pytest -q -n auto --maxprocesses 8 --dist worksteal --short

test-long: $(VENV)/installed-test cuda-extra
	$(BIN)/python -m pytest -q -n auto --maxprocesses 8 --dist worksteal --longer 3

test-install: $(VENV)/installed-test
	$(BIN)/python -m pytest -q -rP -m index tests/cli/test_install.py

# It installs nothing: the link makes this checkout importable.
test-gpu: build/mypy/cgraph
	PYTHONPATH="$(CURDIR)/build/mypy$${PYTHONPATH:+:$$PYTHONPATH}" $(PYTHON) -m pytest -q -rs -m gpu $(ARGS)

test-planner:
	PYTHON="$(PYTHON)" .ci/planner $(ARGS)

test-faults: $(VENV)/installed-test cuda-extra
	$(BIN)/python -m pytest -q -n auto --maxprocesses 8 -m planted

lint: $(VENV)/installed-lint build/mypy/cgraph
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	cd build/mypy && ../../$(BIN)/lint-imports --no-cache --no-logo ../../pyproject.toml

# The one that fits the driver, if there is a card.
cuda-extra: $(VENV)/installed
	$(BIN)/python -c "from cgraph.runtime.cuda.device.libraries import *; gpu_present() and print(fitting_extra())" \
		 | xargs -r -I {} $(BIN)/python -m pip install -q -e ".[{}]"

$(VENV)/installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install -q -e .
	touch $@

# A PyTorch for CUDA 13 writes its cuDNN over that of `cuda12`, which is then put back.
$(VENV)/installed-test: $(VENV)/installed
	$(BIN)/python -m pip show -q torch 2>/dev/null || $(BIN)/python -m pip install -q "$(TORCH)"
	$(BIN)/python -m pip install -q -e ".[test]"
	$(BIN)/python -m pip freeze | grep ^nvidia-cudnn-cu12== | xargs -r $(BIN)/python -m pip install -q --force-reinstall --no-deps
	touch $@

$(VENV)/installed-%: $(VENV)/installed
	$(BIN)/python -m pip install -q -e ".[$*]"
	touch $@

build/mypy/cgraph:
	mkdir -p build/mypy
	ln -sfn ../.. $@
