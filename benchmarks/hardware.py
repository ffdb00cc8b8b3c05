"""The devices that a benchmark runs on: real GPUs, or the virtual ones of the tests."""

import click
import torch

virtual_option = click.option("--virtual", is_flag=True, help="Use virtual devices, on which times mean nothing.")


def accelerators(virtual: bool) -> list[str]:
    if virtual:
        from tests.virtual import install

        return install()
    if not torch.cuda.is_available():
        raise click.UsageError("there is no GPU: pass --virtual to run on virtual devices.")
    return [f"cuda:{index}" for index in range(torch.cuda.device_count())]


def describe(device: str) -> str:
    name = torch.cuda.get_device_name(device) if device.startswith("cuda") else "virtual devices (simulated)"
    return f"{name}, torch {torch.__version__}"
