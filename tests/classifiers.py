"""Tiny classifiers and backbones, and their oracle: each row alone, without its padding, in the unsplit model."""

import torch
from torch.nn import functional
from transformers import AutoModel, AutoModelForSequenceClassification

from tests.oracle import assert_close, assert_same_gradients, make_batch, take_gradients
from tests.tiny_models import VOCAB, randomized, tiny_config

PAD = 1


def tiny_classifier(model_type, **overrides):
    config = tiny_config(model_type, **{"pad_token_id": PAD, "num_labels": 3} | overrides)
    return randomized(AutoModelForSequenceClassification, config)


def tiny_backbone(model_type, **overrides):
    return randomized(AutoModel, tiny_config(model_type, **overrides))


def ragged(side="right", lengths=(9, 3, 12, 7, 6)):
    """The padding is not the pad id. Row 0 ends in that id, as it does where the pad id is also the end of a text."""
    batch = make_batch(lengths, side)
    batch["input_ids"][0, batch["attention_mask"][0].nonzero()[-1]] = PAD
    return {name: batch[name] for name in ("input_ids", "attention_mask")}


def pairs(side="right", count=3, context=40):
    """A chosen and a rejected row after each context, and their groups."""
    generator = torch.Generator().manual_seed(0)
    contexts = torch.randint(3, VOCAB, (count, context), generator=generator).repeat_interleave(2, 0)
    rows = [
        torch.cat([each, torch.randint(3, VOCAB, (3 + i % 3,), generator=generator)]) for i, each in enumerate(contexts)
    ]
    ids = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=PAD, padding_side=side)
    return {"input_ids": ids, "attention_mask": (ids != PAD).long()}, torch.arange(len(rows)) // 2


def pairwise(out, rows):
    """The Bradley-Terry loss. Even rows are the chosen ones."""
    signs = 1 - 2 * (rows % 2).to(out.logits.device)
    margins = (out.logits[:, 0] * signs).view(-1, 2).sum(1)
    return -functional.logsigmoid(margins).repeat_interleave(2)


def outputs_alone(model, attention_mask, input_ids=None, inputs_embeds=None, labels=None, **keywords):
    name, given = ("inputs_embeds", inputs_embeds) if input_ids is None else ("input_ids", input_ids)
    for row, mask in enumerate(attention_mask.bool()):
        own = {} if labels is None else {"labels": labels[row : row + 1]}
        yield model(**{name: given[row, mask][None]}, **own, **keywords, use_cache=False)


def scores_alone(model, **batch):
    return torch.cat([out.logits for out in outputs_alone(model, **batch)])


def states_alone(model, **batch):
    """The last hidden states, with 0 at padding."""
    mask = batch["attention_mask"].bool()
    states = torch.cat([out.last_hidden_state[0] for out in outputs_alone(model, **batch)])
    return states.new_zeros(*mask.shape, states.shape[-1]).index_put((mask,), states)


def assert_classifies(sharded, unsplit, batch, labels, **options):
    """`model(...)`, `forward_backward` and `score` all give the oracle's results and gradients."""
    leaves = {"inputs_embeds": batch.get("inputs_embeds")}
    alone = list(outputs_alone(unsplit, **batch, labels=labels))
    loss = torch.stack([out.loss for out, label in zip(alone, labels, strict=True) if (label != -100).all()]).mean()
    loss.backward()
    gradients = take_gradients(unsplit, **leaves)

    out = sharded(**batch, labels=labels, **options)
    assert type(out) is type(alone[0])
    assert_close(out.logits, torch.cat([each.logits for each in alone]), name="logits")
    assert_close(out.loss, loss, name="loss")
    out.loss.backward()
    assert_same_gradients(take_gradients(sharded, **leaves), gradients)
    for call in (sharded.forward_backward, sharded.score):
        result = call(**batch, labels=labels, **options)
        assert_close(result.loss, loss, name="loss")
        assert_close(result.row_losses, out.row_losses, name="row losses")
    assert_same_gradients(take_gradients(sharded, **leaves), gradients)


def assert_gives_states(sharded, unsplit, batch):
    def loss_fn(out, _rows=None):
        return out.last_hidden_state.sin().sum((1, 2))

    expected = states_alone(unsplit, **batch)
    expected.sin().sum((1, 2)).mean().backward()
    gradients = take_gradients(unsplit)
    out = sharded(**batch)
    assert_close(out.last_hidden_state, expected)
    loss_fn(out).mean().backward()
    assert_same_gradients(take_gradients(sharded), gradients)
    assert_close(sharded.forward_backward(**batch, loss_fn=loss_fn).row_losses, loss_fn(out))
    assert_same_gradients(take_gradients(sharded), gradients)
