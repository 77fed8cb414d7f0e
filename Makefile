PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin

.PHONY: demo test test-gpu test-planner lint

demo: $(VENV)/installed
	$(BIN)/python -m cgraph.runtime.cuda.libraries | xargs -r -I {} $(BIN)/python -m pip install -q -e ".[{}]"
	$(BIN)/python examples/vad.py

test: $(VENV)/installed-test
	$(BIN)/python -m pytest -q -n auto --maxprocesses 8

# It installs nothing: the link makes this checkout importable.
test-gpu: build/mypy/cgraph
	PYTHONPATH="$(CURDIR)/build/mypy$${PYTHONPATH:+:$$PYTHONPATH}" $(PYTHON) -m pytest -q -rs -m gpu $(ARGS)

test-planner:
	PYTHON="$(PYTHON)" .ci/planner cuda12
	PYTHON="$(PYTHON)" .ci/planner cuda13

lint: $(VENV)/installed-lint build/mypy/cgraph
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

$(VENV)/installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install -q -e .
	touch $@

$(VENV)/installed-%: $(VENV)/installed
	$(BIN)/python -m pip install -q -e ".[$*]"
	touch $@

build/mypy/cgraph:
	mkdir -p build/mypy
	ln -sfn ../.. $@
