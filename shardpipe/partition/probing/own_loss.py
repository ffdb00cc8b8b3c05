"""Is the loss that a model's forward returns the plain cross-entropy, which the stages compute in its place?

Only transformers' own code can be cleared by a trial. Other code may add a term for inputs that no trial has.
"""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers import PreTrainedModel
from transformers.loss.loss_utils import ForCausalLMLoss, ForSequenceClassificationLoss
from transformers.utils import ModelOutput

from shardpipe.compat.pretrained import is_from_transformers, loss_function_of, set_loss_function
from shardpipe.compat.trl_forward import patched_forward
from shardpipe.partition.model.anatomy import keywords_of, logits_only
from shardpipe.partition.model.tasks import Task

_TOLERANCE = 1e-5  # Both losses come from the same logits, so only the order of one sum differs.
_IGNORED = -100


def has_own_loss_function(model: PreTrainedModel, task: Task) -> bool:
    """No trial could clear one: it may weigh only some tokens differently."""
    if type(model).loss_function is not PreTrainedModel.loss_function:
        return True
    return loss_function_of(model) is not (ForCausalLMLoss if task is Task.LM else ForSequenceClassificationLoss)


def own_forward_objection(model: PreTrainedModel) -> str | None:
    is_called_as_usual = type(model).__call__ is nn.Module.__call__ and patched_forward(model) is None
    if is_called_as_usual and is_from_transformers(type(model).forward):
        return None
    return "its forward is not transformers' own, and may compute another loss"


def takes_shifted_labels(model: PreTrainedModel, ids: Tensor, labels: Tensor) -> bool:
    """Whether each column's logits predict that column's label, as in BART's decoder. Then the first label counts.

    `model` is a twin, which this changes, and `ids` is one row. A subclass is taken to follow its type's rule.
    """
    forwards = (vars(kind)["forward"] for kind in type(model).__mro__ if "forward" in vars(kind))
    first_only = functional.pad(labels[:, :1], (0, labels.shape[1] - 1), value=_IGNORED)
    output = _stock_output(model, partial(next(filter(is_from_transformers, forwards)), model), ids, first_only)
    return output is not None and bool(output.loss.sum() > 0)  # The mean over no labels is NaN.


def try_loss(model: PreTrainedModel, ids: Tensor, labels: Tensor, are_shifted: bool) -> str | None:
    """`model` is a twin, which this changes, and `ids` is one row. `labels` are on the logits' device."""
    model.training = True  # Only the outermost module, where a term may be added in training alone.
    if objection := own_forward_objection(model):
        try:
            loss = getattr(model(input_ids=ids, labels=labels, **logits_only(model)), "loss", None)
        except TypeError:
            if "labels" in keywords_of(model):
                raise
            return None
        return None if loss is None else objection
    output = _stock_output(model, model, ids, labels)
    if output is None:
        return None
    logits, targets = (output.logits[0], labels[0]) if are_shifted else (output.logits[0, :-1], labels[0, 1:])
    plain = functional.cross_entropy(logits.cpu().float(), targets.cpu())
    tolerance = max(_TOLERANCE, 4 * torch.finfo(output.loss.dtype).eps)
    if output.loss.numel() == 1 and torch.isclose(output.loss.cpu().float(), plain, rtol=tolerance, equal_nan=True):
        return None
    return "its forward returns another loss than the plain cross-entropy"


def _stock_output(
    model: PreTrainedModel, forward: Callable[..., ModelOutput], ids: Tensor, labels: Tensor
) -> ModelOutput | None:
    """None if `forward` gives no loss: some types take no labels, or only together with an image."""
    set_loss_function(model, ForCausalLMLoss)  # A user's own is found without a trial.
    try:
        output = forward(input_ids=ids, labels=labels, **logits_only(model))
    except torch.OutOfMemoryError:
        raise
    except Exception:
        return None
    return None if getattr(output, "loss", None) is None else output
