"""Drawing the loop's samples: from each row's own seed, and alike on every rank.

transformers' loop calls `torch.multinomial` on the scores that its processors return. Those are given a type that
answers this one call, so that a processor's or a hook's own draws stay as they are.
"""

from collections.abc import Callable, Iterable, Sequence

import numpy as np
import torch
from torch import Tensor
from transformers import LogitsProcessorList

from shardpipe.compat.attention import LazyTensor
from shardpipe.engine.ranks.group import RankGroup
from shardpipe.engine.runtime.frames import upload
from shardpipe.kernels.dropout import mix

_ON_THE_WAY = ("softmax", "reshape", "add")  # What the loop does to the scores before it draws.


class Drawing(LogitsProcessorList):
    """The loop's processors. `seeds` has one for each of the caller's rows; with None, torch's generator draws."""

    def __init__(self, processors: Iterable[Callable[..., Tensor]], seeds: np.ndarray | None, group: RankGroup) -> None:
        super().__init__(processors)
        self._seeds, self._group = seeds, group
        self._steps = self._draws = 0

    def __call__(self, input_ids: Tensor, scores: Tensor, **keywords: object) -> Tensor:
        self.check()
        self._steps += 1
        return _Scores.of(super().__call__(input_ids, scores, **keywords), self)

    def check(self) -> None:
        if self._draws != self._steps:
            raise RuntimeError(
                "this version of transformers samples in another way, which `row_seeds` and ranks cannot follow: "
                "leave out `row_seeds` and use one process, or decode greedily."
            )

    def draw(self, probs: Tensor, num_samples: int) -> Tensor:
        self._draws += 1
        if self._seeds is None:
            return self._group.of_first_rank("sampling", torch.multinomial(probs, num_samples))
        if not probs.isfinite().all():
            raise RuntimeError("a row's probabilities are not finite, so it cannot be sampled: check its logits.")
        # The Gumbel-max trick. An inverse CDF would let rounding anywhere in the vocabulary move the sample.
        drawn = (probs / _exponentials(self._seeds, self._draws, probs)).topk(num_samples).indices
        return self._group.of_first_rank("sampling", drawn)


def _exponentials(seeds: np.ndarray, step: int, like: Tensor) -> Tensor:
    """Noise that is a hash of the row's seed, which of its samples this is, the step and the token."""
    copies = range(len(like) // len(seeds))
    entropy = ((seed % 2**64, copy, step) for seed in seeds.tolist() for copy in copies)
    keys = upload(
        np.stack([np.random.SeedSequence(each).generate_state(2) for each in entropy]).view(np.int32), like.device
    )
    tokens = mix(torch.arange(like.shape[1], dtype=torch.int32, device=like.device))
    bits = mix(mix(tokens ^ keys[:, :1]) ^ keys[:, 1:]).bitwise_and_(2**31 - 1)
    return bits.float().add_(0.5).mul_(-(2.0**-31)).clamp_(min=2.0**-24 - 1).log1p_().neg_()


class _Scores(Tensor):
    drawing: Drawing

    @classmethod
    def of(cls, x: Tensor, drawing: Drawing) -> Tensor:
        scores = x.as_subclass(cls)
        scores.drawing = drawing
        return scores

    @classmethod
    def __torch_function__(
        cls,
        func: Callable[..., object],
        types: object,
        args: Sequence[object] = (),
        kwargs: dict[str, object] | None = None,
    ) -> object:
        own = args[0] if args and isinstance(args[0], _Scores) else None
        if own is not None and func is torch.multinomial:
            return LazyTensor.as_plain_tensor(own.drawing.draw, args, kwargs or {})
        result = LazyTensor.as_plain_tensor(func, args, kwargs or {})
        goes_on = own is not None and getattr(func, "__name__", "") in _ON_THE_WAY
        return cls.of(result, own.drawing) if goes_on and own is not None and isinstance(result, Tensor) else result


def plain_scores(scores: Iterable[Tensor]) -> tuple[Tensor, ...]:
    return tuple(x.as_subclass(Tensor) for x in scores)
