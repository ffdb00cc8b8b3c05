VENV ?= .venv
BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt
OLDEST := .venv-oldest
OLDEST_PYTHON := PYTHONPATH="$(CURDIR)/$(OLDEST)" $(BIN)/python
PYTEST_ARGS ?= -n 2

.PHONY: run test test-clients test-oldest check-install lint gpu-report

run: $(VENV)/.installed
	$(BIN)/shardpipe tune

test: $(VENV)/.installed-dev
	$(BIN)/python -m pytest $(PYTEST_ARGS)

test-clients: $(VENV)/.installed-clients
	$(BIN)/python -m pytest tests/devices/clients

test-oldest: $(VENV)/.installed-dev $(OLDEST)/.installed
	$(OLDEST_PYTHON) -c "import transformers; print('transformers', transformers.__version__)"
	$(OLDEST_PYTHON) -m pytest $(PYTEST_ARGS)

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
	$(INSTALL) --editable ".[dev]"
	touch $@

# nanoGCG pins an old transformers, and lm-eval's model class needs few of the harness's many dependencies.
$(VENV)/.installed-clients: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) --editable ".[clients]"
	$(INSTALL) --no-deps --no-compile lm-eval==0.4.13 nanogcg==0.3.0
	touch $@

# A folder that goes before the environment on the path, so torch is not installed twice.
$(OLDEST)/.installed: pyproject.toml | $(BIN)/python
	rm -rf $(OLDEST)
	$(INSTALL) --no-compile --no-warn-conflicts --target $(OLDEST) transformers==5.17.0 huggingface_hub==1.33.0
	touch $@
