"""The output of a classifier or a backbone: its class, and whether a classifier pools as stages will."""

import torch
from torch import Tensor, nn
from transformers.modeling_outputs import CausalLMOutputWithPast
from transformers.utils import ModelOutput

from shardpipe.partition.model.anatomy import logits_only
from shardpipe.partition.model.tasks import Task, pad_id
from shardpipe.partition.probing.bench import LONG, Bench


class OwnPooling(ValueError):
    """No path can say what a padded row of such a model would get alone."""


def find_output_type(bench: Bench) -> type[ModelOutput]:
    anatomy = bench.anatomy
    if anatomy.task is Task.LM:
        return CausalLMOutputWithPast
    if anatomy.task is Task.CLASSIFIER:
        _check_pooling(bench)
    return type(anatomy.model(input_ids=bench.ids(LONG), **logits_only(anatomy.model)))


def _check_pooling(bench: Bench) -> None:
    """The head's output is replaced by numbers that tell the columns apart, since a new head may be all zeros."""
    model, pad, size = bench.anatomy.model, pad_id(bench.anatomy.model), bench.anatomy.vocab_size
    row = [(i + 1) % size if i == pad else i for i in bench.ids(LONG)[0].tolist()]
    rows = [row, *([[*row[:2], pad, *row[2:], pad]] if pad is not None and 0 <= pad < size else [])]
    seen: list[Tensor] = []

    def numbered(_head: nn.Module, _args: object, scores: Tensor) -> Tensor:
        numbers = torch.arange(scores.numel(), device="cpu").view(scores.shape) % 127 - 63
        seen.append(bench.move(numbers.to(scores.dtype), scores.device))
        return seen[-1].clone()

    for ids, column in zip(rows, (-1, -2), strict=False):
        seen.clear()
        with bench.anatomy.head_module.register_forward_hook(numbered):
            logits = model(input_ids=bench.ids(ids), **logits_only(model)).logits
        is_by_token = len(seen) == 1 and seen[0].shape[:-1] == (1, len(ids))
        if not is_by_token or not torch.equal(logits.cpu().float(), seen[0][:, column].cpu().float()):
            raise OwnPooling(
                f"{type(model).__name__} cannot be split: its logits are not the output of `{bench.anatomy.head}` at "
                "each row's last token that is not the pad id. Shard its `base_model`, and pool that one's "
                "`last_hidden_state` yourself."
            )
