"""The process, or the processes under torchrun, that run a command; and loading the model into them."""

import os
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar, Unpack

import click

from shardpipe.cli.options import ModelFlags
from shardpipe.cli.placement import Stages, budgets_and_stages
from shardpipe.cli.quantize import quantization_config
from shardpipe.cli.stored import stored_config, stored_tokenizer
from shardpipe.prompts.out_folder import LAYOUT, PROMPT_CONFIG

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh
    from transformers import PreTrainedTokenizerBase

    from shardpipe import ShardedModel

T = TypeVar("T")


def rank() -> int:
    return int(os.environ.get("RANK", 0)) if world_size() > 1 else 0


def world_size() -> int:
    return int(os.environ.get("WORLD_SIZE", 1))


def say(text: str = "") -> None:
    if rank() == 0:
        click.echo(text)


def on_first_rank(work: Callable[[], T]) -> T:
    """Files are read and written by rank 0 alone. One process does without torch until it loads the model."""
    if world_size() == 1:
        return work()
    from shardpipe.prompts import ranks

    return ranks.on_first_rank(work)


@contextmanager
def device_mesh(dp: int, stages: Stages | None) -> Iterator["DeviceMesh | None"]:
    """The mesh of a torchrun job, or None in one process."""
    world = world_size()
    if world % dp:
        raise ValueError(f"--dp {dp} must divide the number of processes, {world}: launch with torchrun.")
    if world == 1:
        yield None
        return
    import torch
    from torch.distributed.device_mesh import init_device_mesh

    accelerator = torch.accelerator.current_accelerator(check_available=True)
    device_type = "cpu"
    if accelerator and not (isinstance(stages, list) and all(_on_cpu(stage) for stage in stages)):
        device_type = accelerator.type
        torch.accelerator.set_device_index(int(os.environ.get("LOCAL_RANK", 0)))
    shape, names = ((world,), ("pp",)) if dp == 1 else ((dp, world // dp), ("dp", "pp"))
    yield init_device_mesh(device_type, shape, mesh_dim_names=names)
    # Not after an error: the other ranks may be gone, and this would wait for them.
    torch.distributed.destroy_process_group()


def load(
    name: str,
    mesh: "DeviceMesh | None",
    step: Mapping[str, int] | None = None,
    check: "Callable[[PreTrainedTokenizerBase], object] | None" = None,
    **flags: Unpack[ModelFlags],
) -> tuple["ShardedModel", "PreTrainedTokenizerBase"]:
    """The sharded model and its tokenizer, which `check` may refuse before any weight is read."""
    if Path(name, LAYOUT).is_file() and not any(Path(name, each).is_file() for each in (PROMPT_CONFIG, "config.json")):
        raise ValueError(f"{name} holds a prompt, not a model: name its model, and give generate --prompt {name}.")
    import torch
    import transformers

    from shardpipe import ShardedModel

    if rank() != 0 or not sys.stderr.isatty():
        transformers.utils.logging.disable_progress_bar()
    placing = on_first_rank(lambda: budgets_and_stages(flags["max_memory"], flags["stages"]))
    tokenizer = None
    if check and stored_config(name):
        tokenizer = stored_tokenizer(name)
        check(tokenizer)
    model = ShardedModel.from_pretrained(
        name,
        auto_class=transformers.AutoModelForCausalLM,
        mesh=mesh,
        step=step,
        micro_batch_size=flags["micro_batch_size"],
        virtual_stages=flags["virtual_stages"],
        recompute=flags["recompute"],
        offload=flags["offload"],
        quantization_config=quantization_config(name, flags),
        **placing,
        **{} if flags["dtype"] is None else {"dtype": getattr(torch, flags["dtype"])},
    )
    return model, tokenizer or stored_tokenizer(name)


def _on_cpu(stage: str | tuple[str, range]) -> bool:
    return (stage if isinstance(stage, str) else stage[0]) == "cpu"
