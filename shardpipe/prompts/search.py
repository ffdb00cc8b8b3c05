"""Gradient-guided search for a prompt of readable tokens.

Each step takes the gradient of a batch's loss to the prompt's one-hot tokens, which estimates what every single swap
would gain. The estimate is rough, so it only proposes: a sample of the best swaps is scored exactly on the same batch.
The best of many on a few examples is often just lucky, so it is kept only if it also wins on examples set aside.
"""

import math
import os
import time
import warnings
from collections.abc import Sequence
from dataclasses import asdict, dataclass

from transformers import PreTrainedTokenizerBase

from shardpipe import ShardedModel
from shardpipe.prompts import limits, out_folder
from shardpipe.prompts.atomic import Files
from shardpipe.prompts.data.examples import Examples, as_examples, label_counts, replies
from shardpipe.prompts.encoding import Encoder, pinned
from shardpipe.prompts.evaluation import Evaluation, evaluation_metrics
from shardpipe.prompts.layout import Place, layout_file, layout_for
from shardpipe.prompts.ranks import on_first_rank
from shardpipe.prompts.run_folder import RunFolder
from shardpipe.prompts.search_judge import Judge, SetAside
from shardpipe.prompts.search_loss import SearchLoss
from shardpipe.prompts.search_proposals import Swaps, starts
from shardpipe.prompts.search_samples import EvenBatchOrder, split
from shardpipe.prompts.task import OnEval, OnStep, Step, Task, frozen, full_name
from shardpipe.prompts.text_prompt import TextPrompts

_STARTS_JUDGED = 3


@dataclass(frozen=True)
class SearchResult:
    """What `search_prompt` returns.

    Attributes:
        text: The best prompt on the examples set aside, which goes on a line of its own at `prompt_at`.
        ids: Its tokens.
        losses: For each step, the loss of the prompt that it kept, on its batch. With labels it is the loss among them.
        before: The evaluation on the held-out examples with no prompt, or None without `eval`.
        after: The same with the final prompt.
        beats_no_prompt: Whether it has a lower loss than no prompt on the examples set aside, and no lower accuracy.
        set_aside: The figures on those examples.
    """

    text: str
    ids: list[int]
    losses: list[float]
    before: Evaluation | None
    after: Evaluation | None
    beats_no_prompt: bool
    set_aside: SetAside


def search_prompt(
    model: ShardedModel,
    tokenizer: PreTrainedTokenizerBase,
    examples: Examples,
    *,
    eval: Examples | None = None,
    prompt_length: int = 8,
    steps: int = 10,
    batch_size: int = 16,
    candidates: int = 8,
    top_k: int = 32,
    set_aside: int = 192,
    seed: int = 0,
    init_text: str | None = None,
    chat: bool = False,
    system: str | None = None,
    prompt_at: Place = "start",
    eos: bool = False,
    out: str | os.PathLike[str] | None = None,
    overwrite: bool = False,
    on_step: OnStep | None = None,
    on_eval: OnEval | None = None,
) -> SearchResult:
    """Search for readable tokens that make a model give each text's target: `shardpipe search` as a function.

    If none of the prompts that it tries beats having no prompt, it returns the best of them with a warning.

    Args:
        model, tokenizer, examples, eval, batch_size, chat, system, eos: As for `tune_prompt`.
        overwrite, on_step, on_eval: As for `tune_prompt`.
        prompt_at: As for `tune_prompt`, but text can only stand in a turn, so "start" is the same as "before-text".
        prompt_length: Tokens in the prompt, unless `init_text` is given.
        steps: Each swaps at most one token.
        candidates: Swaps scored in a step.
        top_k: Tokens for each position from which swaps are drawn.
        set_aside: How many of `examples` only judge prompts, up to a third of them. `eval` never does.
        seed: Decides every random choice.
        init_text: The prompt to start from, which also sets the length.
        out: A folder that always holds the best prompt so far and its metrics. Without it nothing is written.
    """
    prompt_length, steps = limits.count("prompt_length", prompt_length), limits.count("steps", steps)
    batch_size, seed = limits.count("batch_size", batch_size), limits.seed(seed)
    candidates, top_k = limits.count("candidates", candidates), limits.count("top_k", top_k)
    set_aside = limits.count("set_aside", set_aside)
    examples, held_out = as_examples(examples), [] if eval is None else as_examples(eval)
    layout = layout_for(examples, held_out, chat=chat, system=system, prompt_at=prompt_at)
    layout = pinned(layout, tokenizer, examples + held_out)
    task = Task(model, Encoder(tokenizer, layout, eos=eos), examples, held_out, batch_size, seed)
    search = _Search(task, batch_size, set_aside, seed)
    first = search.prompts.filler(prompt_length) if init_text is None else search.prompts.ids_of(init_text)
    search.check_lengths(steps, len(first) + 1)  # and the line break
    described = layout_file(layout, "text", full_name(model.name_or_path))
    with RunFolder(out, task.inputs, overwrite=overwrite) as folder, frozen(model):
        before = task.evaluate(task.held_out)
        if on_eval and before:
            on_eval("before", before)
        search.begin(first, alone=init_text is not None)
        _save(folder, search.result(before), described)
        for number in range(1, steps + 1):
            began = time.perf_counter()
            loss, tokens = search.step(candidates, top_k)
            _save(folder, search.result(before), described)
            if on_step:
                on_step(Step(number, steps, loss, tokens, time.perf_counter() - began))
        after = task.evaluate(task.held_out, search.result(before).text)
        result = search.result(before, after)
        _save(folder, result, described)
    if on_eval and after:
        on_eval("after", after)
    if not result.beats_no_prompt:
        message = "no prompt that the search tried beats having none: use none, or give it more --steps or examples."
        on_first_rank(lambda: warnings.warn(message, stacklevel=4))
    return result


def _save(folder: RunFolder, result: SearchResult, layout: Files) -> None:
    files = out_folder.metrics_files(
        result.losses,
        prompt=result.text,
        prompt_ids=result.ids,
        beats_no_prompt=result.beats_no_prompt,
        set_aside=asdict(result.set_aside),
        **evaluation_metrics(result.before, result.after),
    )
    folder.save_results({out_folder.PROMPT_TEXT: result.text + "\n", **layout, **files})


class _Search:
    """The best prompt so far, improved by at most one swap a step. No held-out example has a say in it."""

    _judge: Judge  # from `begin`

    def __init__(self, task: Task, batch_size: int, set_aside: int, seed: int) -> None:
        self._task, self._seed = task, seed
        self._labels = list(label_counts(task.examples) or [])
        self._learned, self._aside = split(task.examples, self._labels, set_aside, seed)
        self._order = EvenBatchOrder(self._learned, self._labels, batch_size, seed)
        self._batches = (list(replies(batch)) for batch in self._order.batches())
        self.prompts = TextPrompts(task.encoder, task.examples[0])
        self._loss = SearchLoss(task, self.prompts, self._labels)
        self._swaps = Swaps(task.model, self.prompts, seed)
        self._losses: list[float] = []

    def check_lengths(self, steps: int, prompt_length: int) -> None:
        used = list(replies(self._aside + self._order.visited(steps + 1)))  # The starts take a batch too.
        self._task.encoder.check_lengths(self._loss.asked(used), self._task.model, prompt_length)
        self._task.check_lengths(0, prompt_length)  # the held-out examples

    def begin(self, first: list[int], *, alone: bool) -> None:
        """From `first`, or unless it is `alone`, from a better start that names the labels."""
        judged = list(replies(self._aside or self._learned))
        no_prompt = self._loss.calibrate(judged)
        others = [] if alone else starts(self.prompts, self._learned, self._labels, len(first), self._seed)
        best, *rest = self._best_first([first, *others])[:_STARTS_JUDGED] if others else [first]
        self._judge = Judge(self._loss, judged, no_prompt, best)
        for ids in rest:
            self._judge.challenge(ids)
        if math.isinf(no_prompt.loss + self._judge.figures(len(self._aside)).loss):
            raise FloatingPointError("the loss before step 1 is not finite: try --dtype float32.")

    def step(self, candidates: int, top_k: int) -> tuple[float, int]:
        """Returns the kept prompt's loss on the batch, and the number of tokens scored."""
        batch, current, tokens = next(self._batches), self._judge.best, self._loss.tokens
        gradient = self._loss.gradient(current, batch)
        tried = [current, *self._swaps.propose(current, gradient, candidates, top_k)]
        losses = [marks.loss for marks in self._loss.marks(tried, batch)]
        if math.isinf(losses[0]) or not gradient.isfinite().all():
            step = len(self._losses) + 1
            raise FloatingPointError(f"the loss or gradient at step {step} is not finite: try --dtype float32.")
        winner = losses.index(min(losses))
        self._losses.append(losses[winner if self._judge.challenge(tried[winner]) else 0])
        return self._losses[-1], self._loss.tokens - tokens

    def result(self, before: Evaluation | None, after: Evaluation | None = None) -> SearchResult:
        ids, figures = self._judge.best, self._judge.figures(len(self._aside))
        text = self.prompts.text_of(ids)
        return SearchResult(text, ids, self._losses, before, after, self._judge.beats_no_prompt, figures)

    def _best_first(self, prompts: Sequence[list[int]]) -> list[list[int]]:
        losses = [marks.loss for marks in self._loss.marks(prompts, next(self._batches))]
        return [ids for _, ids in sorted(zip(losses, prompts, strict=True))]
