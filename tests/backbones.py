"""The oracle for calls of a backbone and for hidden states: each row alone through the unsplit module."""

import torch

from tests.oracle import assert_close, assert_same_gradients, take_gradients


def states_alone(module, batch, **keywords):
    """Each row's output, and the tensors of its output in the batch's columns, 0 at padding."""
    mask = batch["attention_mask"].bool()
    rows = zip(batch["input_ids"], mask, strict=True)
    outputs = [module(input_ids=ids[real][None], use_cache=False, **keywords) for ids, real in rows]
    return outputs, [in_columns(parts, mask) for parts in zip(*map(tensors_of, outputs), strict=True)]


def in_columns(rows, mask):
    is_flat = rows[0].ndim == 2
    values = torch.cat([x if is_flat else x[0] for x in rows])
    whole = values.new_zeros(*mask.shape, *values.shape[1:]).index_put((mask,), values)
    return whole.flatten(0, 1) if is_flat else whole


def tensors_of(output):
    names = ("hidden_states", "router_logits", "last_hidden_state", "logits")
    fields = (output[name] for name in names if output.get(name) is not None)
    return [x for field in fields for x in (field if isinstance(field, tuple) else [field]) if x is not None]


def weighed(tensors):
    """A loss to which every value matters differently."""
    generator = torch.Generator().manual_seed(0)
    return sum((x.cpu() * torch.randn(x.shape, generator=generator, dtype=x.dtype)).sum() for x in tensors)


def assert_states_exact(sharded, unsplit, batch, pick=lambda model: model.base_model, **keywords):
    """Of the module that `pick` gives: the output's tensors, and the gradients that they give the weights."""
    _, expected = states_alone(pick(unsplit), batch, **keywords)
    output = pick(sharded)(input_ids=batch["input_ids"], attention_mask=batch["attention_mask"], **keywords)
    for actual, wanted in zip(tensors_of(output), expected, strict=True):
        assert_close(actual, wanted)
    for tensors in (tensors_of(output), expected):
        weighed(tensors).backward()
    assert_same_gradients(take_gradients(sharded), take_gradients(unsplit))
    return output
