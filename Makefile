VENV ?= .venv
BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt

.PHONY: run test test-clients lint

run: $(VENV)/.installed
	$(BIN)/shardpipe tune

test: $(VENV)/.installed-dev
	$(BIN)/python -m pytest -n 2

test-clients: $(VENV)/.installed-clients
	$(BIN)/python -m pytest tests/devices/clients

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

gpu-report: $(VENV)/.installed-dev
	$(BIN)/python -m benchmarks.gpu_report

$(BIN)/python:
	python3 -m venv $(VENV)

$(VENV)/.installed: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) --editable .
	touch $@

$(VENV)/.installed-dev: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) --editable ".[dev]"
	touch $@

# nanoGCG pins an old transformers, and lm-eval's model class needs few of the harness's many dependencies.
$(VENV)/.installed-clients: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) --editable ".[clients]"
	$(INSTALL) --no-deps --no-compile lm-eval==0.4.13 nanogcg==0.3.0
	touch $@
