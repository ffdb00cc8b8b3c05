"""The attention mask of a pack, or of a prefix that is read in place, made by the model's own code.

transformers hands a mask builder the model's rule (causal, a window, chunks) as a function of two indices. Asked about
the tokens' true positions, and joined with "is an ancestor", that rule is the tree's mask. Only copies of the
modules that make masks are told to use this builder: the blocks keep their config, and so their attention function.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import cast

import numpy as np
import torch
from torch import Tensor, nn
from transformers import AttentionMaskInterface, PreTrainedConfig

from shardpipe.compat.pretrained import register_mask_builder, with_attention
from shardpipe.partition.model.anatomy import Anatomy

_BUILDER = "shardpipe_masks"
Build = Callable[..., Tensor | None]  # transformers' builder for the model's attention.
MakeMask = Callable[[Build, Mapping[str, object]], Tensor | None]  # Given that, and its arguments.
Rule = Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]  # Of a line, a head, a query and a key.


@dataclass(frozen=True)
class Pack:
    """For each key, the cached ones first: its position, and the end of the run of later keys that may see it."""

    positions: Tensor
    ends: Tensor

    @staticmethod
    def table(start: int, positions: np.ndarray, ends: np.ndarray) -> np.ndarray:
        """Both fields, for slots that follow `start` keys which all of them see."""
        cached = np.stack([np.arange(start), np.full(start, start + len(ends))])
        return np.concatenate([cached, np.stack([positions, ends + start])], 1)

    def mask(self, build: Build, arguments: Mapping[str, object]) -> Tensor | None:
        own_rule = cast(Rule, arguments["mask_function"])

        def rule(line: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
            is_ancestor = torch.logical_and(key <= query, query < self.ends[key])
            return is_ancestor & own_rule(line, head, self.positions[query], self.positions[key])

        never_skip = {"allow_is_causal_skip": False, "allow_is_bidirectional_skip": False}
        return build(**{**arguments, **never_skip, "mask_function": rule})


def takes_masks(anatomy: Anatomy) -> bool:
    """The other kernels take no mask of any shape, or compile a new one for each pack."""
    return anatomy.model.config._attn_implementation in ("eager", "sdpa")


@contextmanager
def masking(modules: Iterable[nn.Module], make: MakeMask) -> Iterator[None]:
    """Meanwhile `modules`, which must be the caller's own copies, have their masks made by `make`."""
    register_mask_builder(_BUILDER, _build)
    configs = [(vars(module), vars(module)["config"]) for module in modules if "config" in vars(module)]
    try:
        for state, config in configs:
            state["config"] = _masking_config(config, make)
        yield
    finally:
        for state, config in configs:
            state["config"] = config


def _masking_config(config: PreTrainedConfig, make: MakeMask) -> PreTrainedConfig:
    """A vision-language model makes the masks itself, from its text model's config."""
    inner = {name: each for name in config.sub_configs if isinstance(each := vars(config).get(name), PreTrainedConfig)}
    result = with_attention(config, _BUILDER)
    vars(result).update(
        {name: _masking_config(each, make) for name, each in inner.items()}, **{_BUILDER: (make, config)}
    )
    return result


def _build(*, config: PreTrainedConfig, **arguments: object) -> Tensor | None:
    make, own_config = vars(config)[_BUILDER]
    return make(AttentionMaskInterface()[own_config._attn_implementation], {**arguments, "config": own_config})
