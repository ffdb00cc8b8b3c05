"""A transformers output whose tensors are computed when first read. It leans on how `ModelOutput` stores them."""

from collections import OrderedDict
from collections.abc import Callable, ItemsView, ValuesView
from functools import cached_property

from torch import Tensor
from transformers.modeling_outputs import CausalLMOutputWithPast


class LazyOutput(CausalLMOutputWithPast):
    """What `loss_fn` gets. Tools copy an output by calling its class with its fields, so that stays the constructor."""

    _logits: Callable[[], Tensor]
    _token_losses: Callable[[], Tensor | None] | None = None

    @classmethod
    def of(cls, logits: Callable[[], Tensor], token_losses: Callable[[], Tensor | None]) -> "LazyOutput":
        out = cls()
        del out.logits
        OrderedDict.__setitem__(out, "logits", None)  # The key, whose value `_fill` sets.
        out._logits, out._token_losses = logits, token_losses
        return out

    @cached_property
    def logits(self) -> Tensor:
        return self._logits()

    @cached_property
    def token_losses(self) -> Tensor | None:
        return self._token_losses and self._token_losses()

    def items(self) -> ItemsView[str, Tensor]:
        self._fill()
        return super().items()

    def values(self) -> ValuesView[Tensor]:
        self._fill()
        return super().values()

    def get(self, key: str, default: object = None) -> object:
        if key == "logits":
            self._fill()
        return super().get(key, default)

    def _fill(self) -> None:
        self.logits = self.logits  # Setting a field sets its item too.
