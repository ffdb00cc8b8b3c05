"""The oracle: each row run alone, without its padding, through the unsplit model."""

import copy
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from unittest import mock

import torch
from torch.nn import functional

from shardpipe import ShardedModel
from tests.tiny_models import VOCAB, tiny_model

TOLERANCE = 1e-4  # Of the largest value.
# These get a prompt at their embedding's output, and the pad id in its places.
NEED_IDS = {"cpmant", "deepseek_v4", "falcon_h1", "gemma3n_text", "gemma4", "gemma4_text"}
# Their forward compares each column's logits with that same column's label.
TAKE_SHIFTED_LABELS = {
    *("bart", "bigbird_pegasus", "blenderbot", "blenderbot-small", "cpmant", "marian", "mbart", "mvp", "pegasus"),
    *("plbart", "trocr", "whisper", "xlm", "xlnet"),
}


def sharded_pair(model_type="gpt2", stages=("cpu", "cpu"), config=None, **options):
    """A sharded tiny model, and an unsplit copy of it."""
    unsplit = tiny_model(model_type, **(config or {}))
    return ShardedModel(copy.deepcopy(unsplit), stages=list(stages), **options), unsplit


@contextmanager
def staying_in_fp64():
    """Recurrent layers cast to fp32 inside, where their decay rates' gradients are up to 3e-4 off in any layout."""
    stock = torch.Tensor.to

    def to(x, *args, **kwargs):
        result = stock(x, *args, **kwargs)
        return stock(x, result.device) if (x.dtype, result.dtype) == (torch.float64, torch.float32) else result

    with mock.patch.multiple(torch.Tensor, to=to, float=lambda x: to(x, torch.float32)):
        yield


def cut(devices, *starts, blocks=4):
    """`stages` with these devices, the second and later ones starting at `starts`."""
    edges = [0, *starts, blocks]
    return [(device, range(edges[i], edges[i + 1])) for i, device in enumerate(devices)]


def make_batch(lengths=(9, 3, 12, 7, 6), side="right", extra_pads=0, labelled=0.7, seed=0, vocab=VOCAB):
    """Labels lie under the padding too, and on first tokens: the one rule says which to ignore."""
    generator = torch.Generator().manual_seed(seed)
    width = max(lengths) + extra_pads
    ids = torch.randint(3, vocab, (len(lengths), width), generator=generator)
    labels = torch.randint(3, vocab, ids.shape, generator=generator)
    labels[torch.rand(ids.shape, generator=generator) >= labelled] = -100
    mask = torch.arange(width) < torch.tensor(lengths)[:, None]
    longest = lengths.index(max(lengths))
    labels[longest, max(lengths) - 1] = 5  # So that there is one.
    if side == "left":
        shifts = [width - length for length in lengths]
        ids, labels, mask = (
            torch.stack([r.roll(s) for r, s in zip(x, shifts, strict=True)]) for x in (ids, labels, mask)
        )
    return {"input_ids": ids, "attention_mask": mask.long(), "labels": labels}


def make_prompt(model, length=3, seed=1):
    width = model.get_input_embeddings().weight.shape[1]
    return (0.1 * torch.randn(length, width, generator=torch.Generator().manual_seed(seed))).requires_grad_()


def with_embeds(model, batch):
    """The batch with a leaf `inputs_embeds` in place of its ids."""
    embeds = model.get_input_embeddings()(batch["input_ids"]).detach().requires_grad_()
    return {"inputs_embeds": embeds, **{name: x for name, x in batch.items() if name != "input_ids"}}


@dataclass
class Expected:
    logits: torch.Tensor
    token_losses: torch.Tensor
    row_counts: torch.Tensor

    @property
    def row_losses(self):
        return self.token_losses.sum(1)

    @property
    def loss(self):
        return self.token_losses.sum() / self.row_counts.sum()


def rows_alone(
    model,
    input_ids=None,
    inputs_embeds=None,
    attention_mask=None,
    labels=None,
    prompt_embeds=None,
    prompt_at=0,
    from_ids=None,
    **given,
):
    """Differentiable. `position_ids` may be among `given`. `from_ids` makes more inputs from a row's ids."""
    rows, width = (inputs_embeds if input_ids is None else input_ids).shape[:2]
    length = 0 if prompt_embeds is None else len(prompt_embeds)
    all_logits, all_losses, counts = [], [], []
    for row, at in enumerate(torch.as_tensor(prompt_at).expand(rows).tolist()):
        columns = torch.arange(width) if attention_mask is None else attention_mask[row].nonzero()[:, 0]
        inputs = {name: x.expand(rows, -1)[row, columns][None] for name, x in given.items()}
        if input_ids is not None and prompt_embeds is None:
            inputs["input_ids"] = input_ids[row, columns][None]
        else:
            embed = model.get_input_embeddings()
            embeds = inputs_embeds[row, columns][None] if input_ids is None else embed(input_ids[row, columns][None])
            embeds = embeds.to(model.dtype)
            prompt = [] if prompt_embeds is None else [prompt_embeds.to(embeds.dtype)[None]]
            inputs["inputs_embeds"] = torch.cat([embeds[:, :at], *prompt, embeds[:, at:]], 1)
        with ExitStack() as hooks:
            if input_ids is not None and length and (from_ids or model.config.model_type in NEED_IDS):
                ids = input_ids[row, columns]
                pads = ids.new_full((length,), getattr(model.config.get_text_config(), "pad_token_id", None) or 0)
                inputs["input_ids"], soft = torch.cat([ids[:at], pads, ids[at:]])[None], inputs.pop("inputs_embeds")
                hooks.enter_context(embed.register_forward_hook(lambda *_, soft=soft: soft))
            inputs |= from_ids(inputs["input_ids"]) if from_ids else {}
            logits = model(**inputs, use_cache=False).logits[0]
        places = torch.tensor([i + length * (i >= at) for i in range(len(columns))], dtype=torch.long)
        all_logits.append(logits.new_zeros(width, logits.shape[-1]).index_copy(0, columns, logits[places]))
        shift = int(model.config.model_type not in TAKE_SHIFTED_LABELS)
        predicted = columns[places >= shift]
        targets = torch.full_like(predicted, -100) if labels is None else labels[row, predicted]
        precise = logits[places[places >= shift] - shift].to(torch.promote_types(logits.dtype, torch.float32))
        losses = functional.cross_entropy(precise, targets, reduction="none")
        all_losses.append(losses.new_zeros(width).index_copy(0, predicted, losses))
        counts.append((targets != -100).sum())
    return Expected(torch.stack(all_logits), torch.stack(all_losses), torch.stack(counts))


def take_gradients(model, **tensors):
    """The gradients of a model's weights and of other leaves, by name, on the CPU. They are then cleared."""
    leaves = dict(model.named_parameters()) | {name: x for name, x in tensors.items() if x is not None}
    gradients = {name: x.grad.detach().cpu().clone() for name, x in leaves.items() if x.grad is not None}
    for x in leaves.values():
        x.grad = None
    return gradients


def _largest(x):
    """The largest absolute value, or NaN if there is one. It makes no copy, which is slow for a real model's."""
    return float(torch.stack(x.aminmax()).double().abs().max())


def assert_close(actual, expected, tolerance=TOLERANCE, name="", scale=None):
    actual, expected = actual.detach().cpu().to(torch.float64, copy=True), expected.detach().cpu().double()
    assert actual.shape == expected.shape, f"{name}: shape {tuple(actual.shape)}, not {tuple(expected.shape)}"
    error, largest = _largest(actual.sub_(expected)), scale or _largest(expected)
    assert error <= tolerance * largest, f"{name}: off by {error:.3g}, where the largest value is {largest:.3g}"


def assert_same_gradients(actual, expected, tolerance=TOLERANCE):
    """Each within `tolerance` of its own largest value. No gradient counts as one of zeros.

    Some are zero but for rounding, such as a key bias's, which softmax ignores. Those, being under a thousandth
    of the largest gradient, are measured against that thousandth.
    """
    assert expected
    largest = {name: _largest(x.detach()) for name, x in expected.items()}
    floor = 1e-3 * max(largest.values())
    for name in actual.keys() | expected.keys():
        found = actual[name] if name in actual else torch.zeros_like(expected[name])
        wanted = expected[name] if name in expected else torch.zeros_like(found)
        assert_close(found, wanted, tolerance, name, max(largest.get(name, 0.0), floor))


def assert_exact(sharded, unsplit, batch, tolerance=TOLERANCE, expected=None, **options):
    """`model(...)`, `forward_backward` and `score` all give the oracle's results and gradients."""
    leaves = {name: batch.get(name) for name in ("prompt_embeds", "inputs_embeds", "pixel_values")}
    expected = expected or rows_alone(unsplit, **batch)
    expected.loss.backward()
    gradients = take_gradients(unsplit, **leaves)

    out = sharded(**batch, **options)
    assert_close(out.logits, expected.logits, tolerance, "logits")
    assert_close(out.row_losses, expected.row_losses, tolerance, "row losses")
    assert_close(out.loss, expected.loss, tolerance, "loss")
    out.loss.backward()
    assert_same_gradients(take_gradients(sharded, **leaves), gradients, tolerance)

    for result in (sharded.forward_backward(**batch, **options), sharded.score(**batch, **options)):
        assert_close(result.loss, expected.loss, tolerance, "loss")
        assert_close(result.token_losses, expected.token_losses, tolerance, "token losses")
        assert_close(result.row_losses, expected.row_losses, tolerance, "row losses")
        assert result.row_counts.tolist() == expected.row_counts.tolist()
    assert_same_gradients(take_gradients(sharded, **leaves), gradients, tolerance)
