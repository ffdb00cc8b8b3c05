"""What tuning and search share: the examples, the model held still, and how progress is reported."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from torch import Tensor

from shardpipe import ShardedModel
from shardpipe.prompts.batch_order import BatchOrder
from shardpipe.prompts.data.examples import Example, label_counts, replies, spelt_alike
from shardpipe.prompts.encoding import Encoder
from shardpipe.prompts.evaluation import Evaluation, evaluate


@dataclass(frozen=True)
class Step:
    """A finished step, as given to `on_step`.

    Attributes:
        number: Counted from 1.
        steps: How many the run has.
        loss: The loss on its batch.
        tokens: The tokens of its rows, without padding.
        seconds: The time that it took.
    """

    number: int
    steps: int
    loss: float
    tokens: int
    seconds: float


OnStep = Callable[[Step], None]
OnEval = Callable[[str, Evaluation], None]  # "before" (with no prompt) or "after"


class Task:
    """A model, the examples to learn from, and those held out."""

    def __init__(
        self,
        model: ShardedModel,
        encoder: Encoder,
        examples: list[Example],
        held_out: list[Example],
        batch_size: int,
        seed: int,
    ) -> None:
        if not model.can_generate():
            raise TypeError(f"{model.__class__.__name__} predicts no tokens: prompts are found only for a causal LM.")
        encoder.check_turns(examples + held_out)
        self.model = model
        self.encoder = encoder
        self.examples = examples
        self.held_out = spelt_alike(held_out, examples)
        self.order = BatchOrder(examples, batch_size, seed)
        self._batch_size = batch_size
        self._choices = list(label_counts(examples + self.held_out) or [])

    @property
    def inputs(self) -> set[str]:
        """The names and paths that the model, the tokenizer and the examples came from."""
        files = {example.file for part in (self.examples, self.held_out) for example in part}
        return {self.model.name_or_path, self.encoder.tokenizer.name_or_path, *files} - {""}

    def check_lengths(self, steps: int, prompt_length: int) -> None:
        self.encoder.check_lengths(self.order.visited(steps), self.model, prompt_length)
        asked = replies(self.held_out)
        scored = (each._replace(target=target) for each in asked for target in self._choices or [each.target])
        self.encoder.check_lengths(scored, self.model, prompt_length)

    def evaluate(self, held_out: Sequence[Example], prompt: Tensor | str | None = None) -> Evaluation | None:
        """With a soft prompt or one of text in its place, or with none."""
        if not held_out:
            return None
        if isinstance(prompt, str):
            held_out, prompt = [self.encoder.with_text(example, prompt) for example in held_out], None
        return evaluate(self.model, self.encoder, held_out, self._choices, self._batch_size, prompt)


@contextmanager
def frozen(model: ShardedModel) -> Iterator[None]:
    """Eval mode and no weight gradients, whatever the caller's model was set to; both are put back afterwards."""
    trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
    was_training = model.training
    modes = [(module, module.training) for module in model.modules()]
    model.eval()
    for parameter in trainable:
        parameter.requires_grad_(False)
    try:
        yield
    finally:
        for parameter in trainable:
            parameter.requires_grad_(True)
        model.train(was_training)
        for module, training in modes:
            module.training = training


def full_name(name: str) -> str:
    """What a saved prompt calls its model: a folder's real path, or a Hub name."""
    return os.path.realpath(name) if os.path.isdir(name) else name
