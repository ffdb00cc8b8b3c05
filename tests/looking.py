"""The oracle for `capture` and `intervene`: plain hooks on the unsplit model, one row at a time."""

from collections import defaultdict
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import count

import torch

from tests.oracle import rows_alone


def first(output):
    return output[0] if isinstance(output, tuple) else output


def activations_alone(unsplit, names, batch):
    """The named modules' outputs and the loss's gradients to them, in execution order and the batch's columns."""
    seen = defaultdict(list)

    def keep(name, _module, _args, output):
        first(output).requires_grad_().retain_grad()
        seen[name].append(first(output))

    with ExitStack() as stack:
        for name in names:
            stack.enter_context(unsplit.get_submodule(name).register_forward_hook(partial(keep, name)))
        rows_alone(unsplit, **batch).loss.backward()
    mask = batch["attention_mask"].bool()
    values = {name: in_columns([x.detach() for x in rows], mask) for name, rows in seen.items()}
    return values, {name: in_columns([x.grad for x in rows], mask) for name, rows in seen.items()}


def in_columns(rows, mask):
    whole = rows[0].new_zeros(*mask.shape, *rows[0].shape[2:])
    whole[mask] = torch.cat([x[0, -length:] for x, length in zip(rows, mask.sum(1).tolist(), strict=True)])
    return whole


@contextmanager
def changed_alone(unsplit, name, function, batch):
    """While `rows_alone` runs once, `function(x, rows)` changes the module's output, except in the prompt."""
    mask, rows = batch["attention_mask"].bool(), count()

    def change(_module, _args, output):
        row, x = next(rows), first(output)
        start = x.shape[1] - int(mask[row].sum())
        new = function(in_columns([x], mask[row][None]), torch.tensor([row]))
        x = torch.cat([x[:, :start], new[:, mask[row]]], 1)
        return (x, *output[1:]) if isinstance(output, tuple) else x

    with unsplit.get_submodule(name).register_forward_hook(change):
        yield


def hook_count(model):
    tables = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
    return sum(len(vars(module)[table]) for module in model.modules() for table in tables)


def backward_by(sharded, how, batch, **options):
    """The loss, after its backward through one connected graph or through `forward_backward`."""
    if how == "forward_backward":
        return sharded.forward_backward(**batch, **options).loss
    loss = sharded(**batch, **options).loss
    loss.backward()
    return loss


BACKWARDS = ["connected", "forward_backward"]
