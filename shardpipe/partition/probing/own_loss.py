"""Is the loss that a model's forward returns the plain cross-entropy, which the stages compute in its place?"""

import torch
from torch import Tensor
from torch.nn import functional
from transformers import PreTrainedModel
from transformers.loss.loss_utils import ForCausalLMLoss

from shardpipe.compat.pretrained import loss_function_of, set_loss_function
from shardpipe.partition.anatomy import logits_only

_TOLERANCE = 1e-5  # Both losses come from the same logits, so only the order of one sum differs.


def has_own_loss_function(model: PreTrainedModel) -> bool:
    """No trial could clear one: it may weigh only some tokens differently."""
    if type(model).loss_function is not PreTrainedModel.loss_function:
        return True
    return loss_function_of(model) is not ForCausalLMLoss


def try_loss(model: PreTrainedModel, ids: Tensor, labels: Tensor) -> str | None:
    """`model` is a twin, which this changes, and `ids` is one row. `labels` are on the logits' device.

    Some of transformers' own types have their own code for the loss, as BART's decoder does for labels that are shifted
    already. Their users are promised the usual rule.
    """
    is_stock = "forward" not in vars(model) and type(model).forward.__module__.startswith("transformers.models.")
    made: list[tuple[Tensor, int]] = []
    seen: list[object] = []
    version = labels._version

    def recording(*args: object, **kwargs: object) -> Tensor:
        loss = ForCausalLMLoss(*args, **kwargs)
        made.append((loss, loss._version))
        seen.extend((*args, *kwargs.values()))
        return loss

    set_loss_function(model, recording)
    model.training = True  # Only the outermost module, where a term may be added in training alone.
    try:
        output = model(input_ids=ids, labels=labels, **logits_only(model))
    except torch.OutOfMemoryError:
        raise
    except Exception as error:
        if is_stock or isinstance(error, TypeError):  # It takes no labels, or only together with an image.
            return None
        raise
    loss = getattr(output, "loss", None)
    if loss is None or (is_stock and not made):
        return None
    # A term that is 0 now, such as a penalty on a new adapter, shows only in that the loss is another tensor.
    is_reworked = not is_stock and made and not any(loss is each and loss._version == v for each, v in made)
    # Likewise, labels that it hides may be none of these.
    is_relabelled = labels._version != version or (made and not any(each is labels for each in seen))
    if not is_reworked and (is_stock or not is_relabelled) and loss.numel() == 1 and output.logits is not None:
        plain = functional.cross_entropy(output.logits[0, :-1].cpu().float(), labels[0, 1:].cpu())
        tolerance = max(_TOLERANCE, 4 * torch.finfo(loss.dtype).eps)
        if torch.isclose(loss.cpu().float(), plain, rtol=tolerance, equal_nan=True):
            return None
    return "its forward returns another loss than the plain cross-entropy"
