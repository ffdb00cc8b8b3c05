"""What every example takes: a model's name, and `--stages` as the `shardpipe` command reads it."""

import click
import torch

from shardpipe.cli.placement import budgets_and_stages, parse_stages


def example(default_model):
    """Makes a command of `main(name, stages, ...)`."""

    def read_stages(ctx, param, value):
        return budgets_and_stages(None, parse_stages(ctx, param, value))["stages"]

    name = click.argument("name", default=default_model)
    stages = click.option("--stages", callback=read_stages, help="cuda:0,cuda:1, or cuda:0=0-5,cuda:1=6-11.")
    return lambda main: click.command()(name(stages(main)))


def visible_devices():
    """Every accelerator; without one, the CPU twice."""
    kind = torch.accelerator.current_accelerator(check_available=True)
    return [f"{kind.type}:{i}" for i in range(torch.accelerator.device_count())] if kind else ["cpu", "cpu"]
