VENV ?= .venv
BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt $(PIP_ARGS)
PYTEST_ARGS ?= -n 2 --dist worksteal

.PHONY: run install test test-clients test-oldest check-install lint gpu-report

run: $(VENV)/.installed
	$(BIN)/shardpipe tune

install: $(VENV)/.installed-clients

test: $(VENV)/.installed-dev
	$(BIN)/python -m pytest $(PYTEST_ARGS)

test-clients: $(VENV)/.installed-clients
	$(BIN)/python -m pytest tests/devices/clients

# An environment of its own: laid over the usual one, it would inherit the newer packages' pytest plugins.
test-oldest:
	$(MAKE) test VENV=.venv-oldest PINS="transformers==5.17.0 huggingface_hub==1.33.0"

check-install: | $(BIN)/python
	$(BIN)/python -m tests.installing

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
	$(INSTALL) --editable ".[dev]" $(PINS)
	touch $@

# nanoGCG pins an old transformers, and lm-eval's model class needs few of the harness's many dependencies.
$(VENV)/.installed-clients: $(VENV)/.installed-dev
	$(INSTALL) --no-compile --editable ".[clients]"
	$(INSTALL) --no-deps --no-compile lm-eval==0.4.13 nanogcg==0.3.0
	touch $@
