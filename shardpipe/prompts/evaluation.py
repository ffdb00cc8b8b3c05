"""Loss and accuracy on held-out examples."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypedDict

import torch
from torch import Tensor
from transformers.utils import ModelOutput

from shardpipe import ShardedModel
from shardpipe.prompts.data.examples import Example, replies
from shardpipe.prompts.encoding import IGNORED, Encoder, collate, collate_contexts
from shardpipe.prompts.label_scores import extensions, label_scores

# A checkpoint's own settings may ask otherwise.


class _Decoding(TypedDict):
    do_sample: bool
    num_beams: int
    repetition_penalty: float
    no_repeat_ngram_size: int


GREEDY = _Decoding(do_sample=False, num_beams=1, repetition_penalty=1.0, no_repeat_ngram_size=0)


@dataclass(frozen=True)
class Evaluation:
    """How the model does on the held-out examples.

    Attributes:
        loss: The mean over target tokens.
        accuracy: The share of targets that it gets right. Each reply of a conversation counts, after the true turns.
    """

    loss: float
    accuracy: float


def evaluate(
    model: ShardedModel,
    encoder: Encoder,
    examples: Sequence[Example],
    choices: list[str],
    batch_size: int,
    prompt_embeds: Tensor | None = None,
) -> Evaluation:
    """An example is right if its target is the likeliest of `choices` or, without any, the greedy continuation."""
    examples = [reply if prompt_embeds is None else encoder.with_slot(reply) for reply in replies(examples)]
    total_loss, tokens, right = 0.0, 0, 0
    for start in range(0, len(examples), batch_size):
        batch = examples[start : start + batch_size]
        if choices:
            losses, counts, hits = _score_choices(model, encoder, batch, choices, prompt_embeds)
        else:
            losses, counts, hits = _score_exact_match(model, encoder, batch, prompt_embeds)
        total_loss += losses.sum().item()
        tokens += int(counts.sum())
        right += int(hits.sum())
    return Evaluation(total_loss / tokens, right / len(examples))


def evaluation_metrics(before: Evaluation | None, after: Evaluation | None) -> dict[str, float]:
    """Their entries in metrics.json."""
    metrics: dict[str, float] = {}
    if before:
        metrics |= {"eval_loss_before": before.loss, "eval_accuracy_before": before.accuracy}
    if after:
        metrics |= {"eval_loss": after.loss, "eval_accuracy": after.accuracy}
    return metrics


def _score_choices(
    model: ShardedModel, encoder: Encoder, batch: Sequence[Example], choices: list[str], prompt_embeds: Tensor | None
) -> tuple[Tensor, Tensor, Tensor]:
    rows = [encoder.encode(example._replace(target=choice)) for example in batch for choice in choices]
    result = model.score(**collate(rows), prompt_embeds=prompt_embeds)
    losses = result.row_losses.cpu().view(len(batch), len(choices))
    counts = result.row_counts.cpu().view(len(batch), len(choices))
    truth = torch.tensor([choices.index(example.target) for example in batch])
    each = torch.arange(len(batch))
    likeliest = label_scores(losses.double(), extensions(rows, len(choices))).argmax(dim=1)
    return losses[each, truth], counts[each, truth], likeliest == truth


def _score_exact_match(
    model: ShardedModel, encoder: Encoder, batch: Sequence[Example], prompt_embeds: Tensor | None
) -> tuple[Tensor, Tensor, Tensor]:
    encoded = [encoder.encode(example) for example in batch]
    inputs = collate(encoded)
    result = model.score(**inputs, prompt_embeds=prompt_embeds)
    labels, first_misses = inputs["labels"].clone(), torch.zeros(len(batch))
    # A prompt's own positions have no logits, so only `generate` can say what comes straight after one.
    if adjacent := [i for i, row in enumerate(encoded) if row.prompt_at == row.target_start]:
        contexts = collate_contexts([encoded[i] for i in adjacent])
        first = model.generate(**contexts, prompt_embeds=prompt_embeds, max_new_tokens=1, pad_token_id=0, **GREEDY)
        starts = inputs["prompt_at"][adjacent]
        first_misses[adjacent] = (first[:, -1].cpu() != labels[adjacent, starts]).float()
        labels[adjacent, starts] = IGNORED

    # Greedy decoding gives the target exactly when each of its tokens is the likeliest after those before it.
    def count_misses(out: ModelOutput, rows: Tensor) -> Tensor:
        wanted = labels[rows, 1:].to(out.logits.device)
        return ((out.logits[:, :-1].argmax(dim=-1) != wanted) & (wanted != IGNORED)).sum(dim=1).float()

    misses = model.score(
        input_ids=inputs["input_ids"],
        attention_mask=inputs["attention_mask"],
        prompt_embeds=prompt_embeds,
        prompt_at=inputs["prompt_at"],
        loss_fn=count_misses,
    ).row_losses
    return result.row_losses.cpu(), result.row_counts.cpu(), misses.cpu() + first_misses == 0
