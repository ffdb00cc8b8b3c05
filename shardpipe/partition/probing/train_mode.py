"""What a model does in train mode that it does not do in eval mode, in which the other probes run."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from shardpipe.kernels.dropout import DropoutKeys, KeyedDropout
from shardpipe.partition.model.snapshots import versions
from shardpipe.partition.probing.bench import LONG, SHORT, Bench
from shardpipe.partition.probing.own_code import is_stock


@dataclass(frozen=True)
class TrainMode:
    dropout: bool = False
    draws_more: bool = False  # Than keyed dropout covers, such as LayerDrop or a router's jitter.
    fits_packs: bool = True  # Every dropout mask is by token.
    writes_buffers: bool = False  # So a forward for each micro-batch would not equal one for the batch.
    mixes_rows: bool = False  # A token's result depends on other rows, or on later tokens such as padding.


def try_train_mode(bench: Bench, *, may_pad: bool) -> TrainMode:
    """`bench` is in the model's present mode. `may_pad`: in eval mode, later tokens change nothing."""
    model = bench.anatomy.model
    generators, buffers = _generator_states(bench), _buffer_states(model)
    mode = _keyed(bench, 1, len(SHORT))
    with mode:
        (alone,) = bench.alone(SHORT)
    has_drawn = not all(map(torch.equal, generators, _generator_states(bench)))
    draws_more = has_drawn or any(each.training and vars(each).get("layerdrop") for each in model.modules())
    writes = bool(_changed(model, buffers))
    mixes_rows = False
    # Rounding could make a router choose otherwise here, so only code that no library vouches for is tried.
    if not draws_more and not all(map(is_stock, model.modules())):
        for name, (_, _, value) in buffers.items():  # Both forwards must start from the same buffers.
            owner, _, own_name = name.rpartition(".")
            setattr(model.get_submodule(owner), own_name, value)
        row = (*SHORT, *LONG[len(SHORT) :]) if may_pad else SHORT
        with _keyed(bench, 2, len(row)):
            together = bench.whole(input_ids=bench.ids(row, LONG[::-1][: len(row)]))
        mixes_rows = not bench.agree(together[0, : len(SHORT)], alone)
    if writes:  # Those that change in eval mode too are caches, such as rotary tables.
        writes = bool(_written_by_forward(bench) - _written_by_forward(bench, in_eval_mode=True))
    return TrainMode(mode.was_used, draws_more, mode.keys.are_by_token, writes, mixes_rows)


def _keyed(bench: Bench, rows: int, tokens: int) -> KeyedDropout:
    return KeyedDropout(DropoutKeys(torch.arange(rows, device="cpu"), bench.move, tokens=tokens))


def _buffer_states(model: nn.Module) -> dict[str, tuple[Tensor, object, Tensor]]:
    """By name: the tensor, how often it has been written to, and a copy."""
    return {name: (x, versions([x]).get(x), x.clone()) for name, x in model.named_buffers()}


def _changed(model: nn.Module, before: dict[str, tuple[Tensor, object, Tensor]]) -> set[str]:
    kept = {(name, id(x), version) for name, (x, version, _) in before.items()}
    return {name for name, x in model.named_buffers() if (name, id(x), versions([x]).get(x)) not in kept}


def _written_by_forward(bench: Bench, *, in_eval_mode: bool = False) -> set[str]:
    model = bench.anatomy.model
    for module in model.modules() if in_eval_mode else ():
        module.training = False
    before = _buffer_states(model)
    bench.alone(SHORT)
    return _changed(model, before)


def _generator_states(bench: Bench) -> list[Tensor]:
    accelerators = (device for device in bench.placement.devices if device.type != "cpu")
    return [torch.get_rng_state(), *(torch.get_device_module(d).get_rng_state(d) for d in accelerators)]
