"""Other projects' code, unmodified, given a ShardedModel. `make test-clients` installs it and runs these tests."""

import importlib
import os

import pytest
from transformers import AutoTokenizer


@pytest.fixture
def client():
    """Imports a client. Without it the test is skipped, except under CI, where it fails."""
    return importlib.import_module if os.environ.get("CI") else pytest.importorskip


@pytest.fixture
def stages(devices):
    return [(devices[i], range(block, block + 1)) for block, i in enumerate((3, 0, 1, 2))]


@pytest.fixture
def tokenizer():
    return AutoTokenizer.from_pretrained("distilbert/distilgpt2")
