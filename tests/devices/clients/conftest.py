"""Other projects' code, unmodified, given a ShardedModel. `make test-clients` installs it and runs these tests."""

import importlib
import os

import peft
import pytest
import torch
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


@pytest.fixture
def on_devices(devices, monkeypatch):
    """A class of training arguments, as it would be on a machine whose GPUs are `devices`."""
    monkeypatch.setattr(peft.peft_model, "infer_device", lambda: "cpu")  # safetensors cannot read to a virtual device.

    def subclass(arguments):
        class OnDevices(arguments):
            @property
            def device(self):
                assert super().device  # Reading it sets up accelerate.
                return torch.device(devices[0])

            def __reduce_ex__(self, protocol):
                return dict, ()  # Each checkpoint has a pickle of the arguments, which nothing reads back.

        return OnDevices

    return subclass
