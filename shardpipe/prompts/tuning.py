"""Tuning a soft prompt through a frozen model."""

import hashlib
import math
import os
import time
import warnings
from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import NamedTuple, NoReturn

import torch
from torch import Tensor
from transformers import PreTrainedTokenizerBase

from shardpipe import ShardedModel
from shardpipe.prompts import limits, out_folder
from shardpipe.prompts.checkpoint import READING, Checkpoint, Settings
from shardpipe.prompts.data.examples import Example, Examples, as_examples, as_first_read, digest, spelt_alike
from shardpipe.prompts.encoding import Collated, Encoder, collate, pinned
from shardpipe.prompts.evaluation import Evaluation, evaluation_metrics
from shardpipe.prompts.layout import Layout, Place, layout_for
from shardpipe.prompts.run_folder import RunFolder
from shardpipe.prompts.soft_prompt import SoftPrompt, prompt_files
from shardpipe.prompts.stop_signals import Stopped, deferred_signals
from shardpipe.prompts.task import OnEval, OnStep, Step, Task, frozen, full_name
from shardpipe.prompts.weights_digest import other_state_digest, weights_digest

# The first gradients are far larger than the rest. Unclipped, Adam remembers them and takes small steps for long.
_MAX_GRAD_NORM = 1.0
_BETAS = (0.9, 0.99)
_DECAY_SHARE = 0.4  # the last steps, over which the learning rate falls to 0
_READ_IN_FULL = (
    "the release that began this run left out a part of its data: a column such as `system` or `input`, a turn's mark "
    "of what to learn, or indentation. The run goes on after step {step} with all of it, so its loss may jump."
)


@dataclass(frozen=True)
class TuneResult:
    """What `tune_prompt` returns.

    Attributes:
        prompt: The tuned prompt. Its `layout` and `inputs` know its place.
        losses: One for each step.
        before: The evaluation on the held-out examples with no prompt, or None without `eval`.
        after: The same with the final prompt.
    """

    prompt: SoftPrompt
    losses: list[float]
    before: Evaluation | None
    after: Evaluation | None


def tune_prompt(
    model: ShardedModel,
    tokenizer: PreTrainedTokenizerBase,
    examples: Examples,
    *,
    eval: Examples | None = None,
    prompt_length: int = 20,
    steps: int = 50,
    batch_size: int = 16,
    lr: float = 0.02,
    seed: int = 0,
    init_text: str | None = None,
    chat: bool = False,
    system: str | None = None,
    prompt_at: Place = "start",
    eos: bool = False,
    out: str | os.PathLike[str] | None = None,
    resume: bool = False,
    overwrite: bool = False,
    checkpoint_every: int = 20,
    on_step: OnStep | None = None,
    on_eval: OnEval | None = None,
) -> TuneResult:
    """Tune a soft prompt that makes a frozen model give each text's target: `shardpipe tune` as a function.

    With `out`, Ctrl-C and SIGTERM save the run and then raise `KeyboardInterrupt`. A loss that is not finite saves
    the last good prompt and raises `FloatingPointError`. Under torchrun, every rank calls this with the same arguments.

    Args:
        model: The sharded model. It is held frozen and in eval mode.
        tokenizer: That model's tokenizer.
        examples: `(text, target)` pairs, mappings like a data file's rows, or a data file's path.
        eval: Held-out examples in the same forms, scored before and after.
        prompt_length: Tokens in the prompt.
        steps: Batches to train on.
        batch_size: Examples in a step.
        lr: Adam's learning rate, before it decays.
        seed: Decides the starting tokens and the order of the examples.
        init_text: Start from this text, repeated or cut to `prompt_length`. By default from random tokens.
        chat: Make each text a user's turn in the model's chat template. Conversations do not need it.
        system: The system turn of each chat.
        prompt_at: Where the prompt goes: at the row's "start", at the start of the "system" turn, or "before-text" or
            "after-text". In a conversation the text is the first user's turn.
        eos: End each target with the end-of-text token, so that generation stops.
        out: The folder for the prompt, its metrics and a checkpoint. Without it nothing is written.
        resume: Continue the run in `out`.
        overwrite: Replace the results that `out` holds.
        checkpoint_every: Steps between checkpoints.
        on_step: Called as `on_step(step)` after each step.
        on_eval: Called as `on_eval(when, evaluation)`, where `when` is "before" or "after".
    """
    prompt_length, steps = limits.count("prompt_length", prompt_length), limits.count("steps", steps)
    batch_size, lr, seed = limits.count("batch_size", batch_size), limits.learning_rate(lr), limits.seed(seed)
    checkpoint_every = limits.count("checkpoint_every", checkpoint_every)
    if resume and out is None:
        raise ValueError("resume=True needs out=, the folder of the run to continue.")
    examples, held_out = as_examples(examples), [] if eval is None else as_examples(eval)

    def prepared(examples: list[Example], held_out: list[Example], chat: bool) -> tuple[Task, Settings]:
        layout = layout_for(examples, held_out, chat=chat, system=system, prompt_at=prompt_at)
        layout = pinned(layout, tokenizer, examples + held_out)
        task = Task(model, Encoder(tokenizer, layout, eos=eos), examples, held_out, batch_size, seed)
        task.check_lengths(steps, prompt_length)
        settings = Settings(
            model=full_name(model.name_or_path),
            dtype=str(model.dtype).removeprefix("torch."),
            data=digest(task.examples),
            eval=digest(task.held_out) if task.held_out else None,
            prompt_length=prompt_length,
            steps=steps,
            batch_size=batch_size,
            lr=lr,
            seed=seed,
            init_text=init_text,
            chat=layout.chat,
            eos=eos,
        )
        _add_layout(settings, layout)
        return task, settings

    task, settings = prepared(examples, held_out, chat)
    with RunFolder(out, task.inputs, resume=resume, overwrite=overwrite) as folder, frozen(model):
        weights, other_state = (None, None) if out is None else (weights_digest(model), other_state_digest(model))
        if checkpoint := folder.checkpoint():
            begun_on = _data_as_first_read(checkpoint, settings, examples, held_out)
            # Pairs that are conversations now may need `chat`, which the run did without.
            was_chat = checkpoint.settings["chat"] if any(each.turns for each in examples + held_out) else chat
            first = prepared(*begun_on, was_chat) if begun_on else None
            checkpoint.check_settings(first[1] if first else settings)
            checkpoint.check_model(_signature(model), weights, other_state)
            checkpoint = replace(checkpoint, weights=weights, other_state=other_state)
            if first and len(checkpoint.losses) == steps:  # The prompt is finished, so it keeps its layout.
                (task, settings), first = first, None
            else:
                checkpoint = replace(checkpoint, reading=READING)
            if date := checkpoint.settings.get("date"):
                layout = replace(task.encoder.layout, date=date)
                task.encoder, settings["date"] = Encoder(tokenizer, layout, eos=eos), date
            if first and checkpoint.losses:
                warnings.warn(_READ_IN_FULL.format(step=len(checkpoint.losses)), stacklevel=2)
                checkpoint = replace(checkpoint, settings=settings, before=task.evaluate(task.held_out))
        # Before the first step there is nothing to lose, and damage to a file of version 1 would not show.
        if not (checkpoint and checkpoint.losses):
            checkpoint = replace(_first_checkpoint(task, settings), weights=weights, other_state=other_state)
            folder.save_checkpoint(checkpoint)
        if on_eval and checkpoint.before:
            on_eval("before", checkpoint.before)
        result = _Run(task, checkpoint, folder).finish(checkpoint_every, on_step)
    if on_eval and result.after:
        on_eval("after", result.after)
    return result


def _data_as_first_read(
    checkpoint: Checkpoint, settings: Settings, examples: list[Example], held_out: list[Example]
) -> tuple[list[Example], list[Example]] | None:
    """The examples that a run began on, if they differ from these only by what its release left out."""
    saved = checkpoint.settings["data"], checkpoint.settings["eval"]
    if checkpoint.reading == READING or saved == (settings["data"], settings["eval"]):
        return None
    examples, held_out = as_first_read(examples), as_first_read(held_out)
    digests = digest(examples), digest(spelt_alike(held_out, examples)) if held_out else None
    return (examples, held_out) if digests == saved else None


def _add_layout(settings: Settings, layout: Layout) -> None:
    if layout.prompt_at != "start":
        settings["prompt_at"] = layout.prompt_at
    if layout.system is not None:
        settings["system"] = layout.system
    if layout.chat_template is not None:
        settings["chat_template"] = hashlib.sha256(layout.chat_template.encode()).hexdigest()[:12]
    if layout.date is not None:
        settings["date"] = layout.date


def _signature(model: ShardedModel) -> list[float]:
    """The losses of a few fixed tokens. Unlike a name they change with the weights, on any split."""
    ids = torch.arange(3, 11)[None] % model.config.get_text_config().vocab_size
    losses = model.score(input_ids=ids, labels=ids, labels_are_shifted=False).token_losses
    assert losses is not None
    return losses[0].tolist()


def _first_checkpoint(task: Task, settings: Settings) -> Checkpoint:
    if settings["init_text"] is None:
        prompt = SoftPrompt.from_vocab(task.model, settings["prompt_length"], seed=settings["seed"])
    else:
        tokenizer = task.encoder.tokenizer
        prompt = SoftPrompt.from_text(task.model, tokenizer, settings["init_text"], settings["prompt_length"])
    # On the CPU every rank's update gives the same bits, whatever its accelerator.
    weight = prompt.weight.detach().cpu()
    before = task.evaluate(task.held_out)
    if before and not math.isfinite(before.loss):
        raise FloatingPointError(f"the held-out loss is {before.loss} with no prompt: try --dtype float32.")
    return Checkpoint(
        settings, weight, torch.zeros_like(weight), torch.zeros_like(weight), [], before, _signature(task.model)
    )


class _State(NamedTuple):
    step: int
    prompt: Tensor
    exp_avg: Tensor
    exp_avg_sq: Tensor


class _Run:
    """Adam on the prompt, from a checkpoint to the last step."""

    def __init__(self, task: Task, start: Checkpoint, folder: RunFolder) -> None:
        self._task, self._start, self._folder = task, start, folder
        self._steps: int = start.settings["steps"]
        self._losses = list(start.losses)
        self._prompt = SoftPrompt(start.prompt, base_model=start.settings["model"] or None, layout=task.encoder.layout)
        self._optimizer = torch.optim.Adam(self._prompt.parameters(), betas=_BETAS)
        self._optimizer.state[self._prompt.weight] = {
            "step": torch.tensor(float(len(start.losses))),
            "exp_avg": start.exp_avg.clone(),
            "exp_avg_sq": start.exp_avg_sq.clone(),
        }
        self._last_good = self._state()  # the latest state whose prompt gave a finite loss

    def finish(self, checkpoint_every: int, on_step: OnStep | None) -> TuneResult:
        with deferred_signals() if self._folder.path else nullcontext(lambda: 0) as received_signal:
            encoder, batches = self._task.encoder, self._task.order.batches(start_step=len(self._losses))
            for number in range(len(self._losses) + 1, self._steps + 1):
                began = time.perf_counter()
                batch = collate([row for example in next(batches) for row in encoder.rows(encoder.with_slot(example))])
                loss = self._step(batch)
                if number % checkpoint_every == 0 or number == self._steps:
                    self._folder.save_checkpoint(self._checkpoint(self._state()))
                if on_step:
                    tokens = int(batch["attention_mask"].sum())
                    on_step(Step(number, self._steps, loss, tokens, time.perf_counter() - began))
                if signal_number := received_signal():
                    self._save_results(self._checkpoint(self._state()))
                    message = f"stopped after step {number} and saved in {self._folder.path}: --resume continues."
                    raise Stopped(message, signal_number)
            if self._task.held_out:  # Scoring may take long, and be interrupted.
                self._save_results(self._checkpoint(self._state()))
        after = self._task.evaluate(self._task.held_out, self._prompt.weight.detach())
        if after and not math.isfinite(after.loss):
            self._diverged("the held-out loss")
        self._save_results(self._checkpoint(self._state()), after)
        return TuneResult(self._prompt, self._losses, self._start.before, after)

    def _step(self, batch: Collated) -> float:
        with torch.enable_grad():
            loss = self._task.model.forward_backward(**batch, prompt_embeds=self._prompt).loss.item()
        if not math.isfinite(loss):
            self._diverged(f"the loss at step {len(self._losses) + 1}")
        self._last_good = self._state()
        torch.nn.utils.clip_grad_norm_(self._prompt.parameters(), _MAX_GRAD_NORM)
        share_left = 1 - len(self._losses) / self._steps
        self._optimizer.param_groups[0]["lr"] = self._start.settings["lr"] * min(share_left / _DECAY_SHARE, 1)
        self._optimizer.step()
        self._optimizer.zero_grad()
        if not self._prompt.weight.isfinite().all():
            self._diverged(f"the update at step {len(self._losses) + 1}")
        self._losses.append(loss)
        return loss

    def _state(self) -> _State:
        """The step and a copy of the tensors. Taken every step, so it leaves out the growing list of losses."""
        moments = self._optimizer.state[self._prompt.weight]
        tensors = self._prompt.weight, moments["exp_avg"], moments["exp_avg_sq"]
        return _State(len(self._losses), *(tensor.detach().clone() for tensor in tensors))

    def _checkpoint(self, state: _State) -> Checkpoint:
        step, prompt, exp_avg, exp_avg_sq = state
        return replace(self._start, losses=self._losses[:step], prompt=prompt, exp_avg=exp_avg, exp_avg_sq=exp_avg_sq)

    def _save_results(self, checkpoint: Checkpoint, after: Evaluation | None = None) -> None:
        prompt = SoftPrompt(checkpoint.prompt, base_model=self._prompt.base_model, layout=self._prompt.layout)
        metrics = evaluation_metrics(checkpoint.before, after)
        files = out_folder.metrics_files(checkpoint.losses, settings=checkpoint.settings, **metrics)
        self._folder.save_results({out_folder.CHECKPOINT: checkpoint.to_bytes(), **prompt_files(prompt), **files})

    def _diverged(self, what: str) -> NoReturn:
        good = self._checkpoint(self._last_good)
        self._save_results(good)
        folder = self._folder.path
        kept = f" The last good prompt, after {len(good.losses)} steps, is in {folder}." if folder else ""
        raise FloatingPointError(f"{what} is not finite: lower --lr, or use --dtype float32 or bfloat16.{kept}")
