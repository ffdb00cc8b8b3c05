"""Gradient-guided search for a prompt of readable tokens.

Each step takes the gradient of a batch's loss to the prompt's one-hot tokens, which estimates what every single swap
would gain. The estimate is rough, so it only proposes: a sample of the best swaps is scored exactly on the same batch,
and the best is kept if it beats the current prompt.
"""

import math
import os
import time
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice

import torch
from torch import Tensor
from transformers import PreTrainedTokenizerBase

from shardpipe import ShardedModel
from shardpipe.prompts import limits, out_folder
from shardpipe.prompts.data.examples import Example, Examples, as_examples, replies
from shardpipe.prompts.encoding import Encoded, Encoder, collate, pinned
from shardpipe.prompts.evaluation import Evaluation, evaluation_metrics
from shardpipe.prompts.layout import Layout, Place, layout_file, layout_for
from shardpipe.prompts.ranks import on_first_rank
from shardpipe.prompts.run_folder import RunFolder
from shardpipe.prompts.task import OnEval, OnStep, Step, Task, frozen
from shardpipe.prompts.text_prompt import TextPrompts

_VOCABULARY_CHUNK = 8192  # embeddings made at a time


@dataclass(frozen=True)
class SearchResult:
    """What `search_prompt` returns.

    Attributes:
        text: The prompt, which goes on a line of its own at `prompt_at`.
        ids: Its tokens.
        losses: For each step, the loss of the prompt that it kept, on its batch.
        before: The evaluation on the held-out examples with no prompt, or None without `eval`.
        after: The same with the final prompt.
    """

    text: str
    ids: list[int]
    losses: list[float]
    before: Evaluation | None
    after: Evaluation | None


def search_prompt(
    model: ShardedModel,
    tokenizer: PreTrainedTokenizerBase,
    examples: Examples,
    *,
    eval: Examples | None = None,
    prompt_length: int = 8,
    steps: int = 12,
    batch_size: int = 8,
    candidates: int = 12,
    top_k: int = 32,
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

    Args:
        model, tokenizer, examples, eval, batch_size, chat, system, eos: As for `tune_prompt`.
        overwrite, on_step, on_eval: As for `tune_prompt`.
        prompt_at: As for `tune_prompt`, but text can only stand in a turn, so "start" is the same as "before-text".
        prompt_length: Tokens in the prompt, unless `init_text` is given.
        steps: Each swaps at most one token.
        candidates: Swaps scored in a step.
        top_k: Tokens for each position from which swaps are drawn.
        seed: Decides every random choice.
        init_text: The prompt to start from, which also sets the length.
        out: A folder that always holds the latest step's prompt and metrics. Without it nothing is written.
    """
    prompt_length, steps = limits.count("prompt_length", prompt_length), limits.count("steps", steps)
    batch_size, seed = limits.count("batch_size", batch_size), limits.seed(seed)
    candidates, top_k = limits.count("candidates", candidates), limits.count("top_k", top_k)
    examples, held_out = as_examples(examples), [] if eval is None else as_examples(eval)
    layout = pinned(layout_for(examples, held_out, chat=chat, system=system, prompt_at=prompt_at), tokenizer)
    task = Task(model, Encoder(tokenizer, layout, eos=eos), examples, held_out, batch_size, seed)
    search = _Search(task, prompt_length, init_text, seed)
    task.check_lengths(steps, len(search.ids) + 1)  # and the line break
    with RunFolder(out, task.inputs, overwrite=overwrite) as folder, frozen(model):
        before = task.evaluate(task.held_out)
        if on_eval and before:
            on_eval("before", before)
        for number, batch in enumerate(islice(task.order.batches(), steps), 1):
            began = time.perf_counter()
            tokens = search.step(list(replies(batch)), candidates, top_k)
            _save(folder, search.result(before), layout)
            if on_step:
                on_step(Step(number, steps, search.losses[-1], tokens, time.perf_counter() - began))
        after = task.evaluate(task.held_out, search.result(before).text)
        result = search.result(before, after)
        _save(folder, result, layout)
    if on_eval and after:
        on_eval("after", after)
    return result


def _save(folder: RunFolder, result: SearchResult, layout: Layout) -> None:
    metrics = evaluation_metrics(result.before, result.after)
    files = out_folder.metrics_files(result.losses, prompt=result.text, prompt_ids=result.ids, **metrics)
    folder.save_results({out_folder.PROMPT_TEXT: result.text + "\n", **layout_file(layout, "text"), **files})


class _Search:
    """The current prompt, improved by at most one swap a step."""

    def __init__(self, task: Task, length: int, init_text: str | None, seed: int) -> None:
        self._model = task.model
        self._prompts = TextPrompts(task.encoder, task.examples[0])
        self._vocabulary = torch.tensor(self._prompts.readable_ids(task.model.config.get_text_config().vocab_size))
        self._generator = torch.Generator().manual_seed(seed)
        self.ids = self._prompts.filler(length) if init_text is None else self._prompts.ids_of(init_text)
        self.losses: list[float] = []

    def result(self, before: Evaluation | None, after: Evaluation | None = None) -> SearchResult:
        return SearchResult(self._prompts.text_of(self.ids), self.ids, self.losses, before, after)

    def step(self, batch: Sequence[Example], candidates: int, top_k: int) -> int:
        """Returns the number of tokens scored."""
        rows = [self._prompts.around_prompt(self.ids, example) for example in batch]
        rests = [row for row, _ in rows]
        loss, gradient = self._loss_and_gradient(rests)
        if not all(is_exact for _, is_exact in rows):
            loss = self._loss(self.ids, batch)
        if not (math.isfinite(loss) and gradient.isfinite().all()):
            step = len(self.losses) + 1
            raise FloatingPointError(f"the loss or gradient at step {step} is not finite: try --dtype float32.")
        proposals = self._proposals(gradient, candidates, top_k)
        for proposal in proposals:
            if (proposal_loss := self._loss(proposal, batch)) < loss:
                loss, self.ids = proposal_loss, proposal
        self.losses.append(loss)
        return (1 + len(proposals)) * sum(len(rest.ids) for rest in rests)

    def _loss_and_gradient(self, rows: list[Encoded]) -> tuple[float, Tensor]:
        """The gradient is to the prompt's embeddings, `[length, hidden]`."""
        embeds = self._embed(torch.tensor(self.ids)).requires_grad_()
        with torch.enable_grad():
            loss = self._model.forward_backward(**collate(rows), prompt_embeds=embeds).loss.item()
        assert embeds.grad is not None
        return loss, embeds.grad

    def _proposals(self, gradient: Tensor, candidates: int, top_k: int) -> list[list[int]]:
        # By the chain rule, the gradient to one-hot tokens is the gradient to their embeddings times the table.
        chunks = self._vocabulary.split(_VOCABULARY_CHUNK)
        one_hot_gradient = torch.cat([gradient @ self._embed(chunk).T for chunk in chunks], dim=1)
        best = one_hot_gradient.topk(min(top_k, len(self._vocabulary)), largest=False).indices.cpu()
        # Devices may round a near tie differently, and every rank must score the same candidates.
        tokens = on_first_rank(lambda: self._vocabulary[best].tolist())
        swaps = [(at, token) for at, row in enumerate(tokens) for token in row if token != self.ids[at]]
        shuffled = (swaps[i] for i in torch.randperm(len(swaps), generator=self._generator).tolist())
        proposals = ([*self.ids[:at], token, *self.ids[at + 1 :]] for at, token in shuffled)
        return list(islice(filter(self._prompts.survives, proposals), min(candidates, len(swaps))))

    def _loss(self, ids: list[int], batch: Sequence[Example]) -> float:
        # One call a candidate: its rows then start alike, and `score` computes that start once.
        return self._model.score(**collate([self._prompts.encode(ids, example) for example in batch])).loss.item()

    def _embed(self, ids: Tensor) -> Tensor:
        with torch.no_grad():
            return self._model.embed(ids[None])[0].float()
