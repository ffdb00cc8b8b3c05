"""What a PEFT wrapper adds to a call. Most adapters change only modules, and need nothing here."""

from typing import TypeVar

from torch import Tensor, nn

from shardpipe.compat.peft_models import LanguageModel, is_peft

_Given = TypeVar("_Given")
_PLAIN_FORWARDS = ("BaseTuner.forward", nn.Module.forward.__qualname__)  # With the second, a tuner borrows the model's.


def has_own_prompt(model: object) -> bool:
    if not is_peft(model) or not model.active_peft_config.is_prompt_learning:
        return False
    kind = model.active_peft_config.peft_type.value
    if kind not in ("PROMPT_TUNING", "P_TUNING"):
        raise ValueError(
            f"PEFT's {kind} is not supported, as it is not one prompt before every row: use prompt tuning."
        )
    # `disable_adapter()` switches a prompt off by putting the base model's forward in the wrapper's place.
    return model.forward != model.base_model.forward


def prefix_length(wrapper: object) -> int:
    """Of the keys and values that PEFT's prefix tuning puts into the cache; 0 for any other adapter or model."""
    if is_peft(wrapper) and wrapper.active_peft_config.peft_type == "PREFIX_TUNING":
        return wrapper.active_peft_config.num_virtual_tokens
    return 0


def own_prompt(model: LanguageModel) -> Tensor:
    return model.get_prompt(batch_size=1)[0]


def outer_prompt(wrapper: object, given: _Given) -> _Given | Tensor:
    """The prompt of a call that came through `wrapper`, which may be a PEFT model made after sharding."""
    if not has_own_prompt(wrapper):
        return given
    if given is not None:
        raise ValueError("this PEFT model has a prompt of its own: leave out `prompt_embeds`.")
    return own_prompt(wrapper)


def adapter_objection(model: object) -> str | None:
    """Some adapters look at each call's batch in the wrapper's forward, which stages do not run."""
    if not is_peft(model):
        return None
    config = model.active_peft_config
    if getattr(config, "alora_invocation_tokens", None) or config.peft_type in ("XLORA", "POLY"):
        return "its PEFT adapter works on the whole batch"
    return None


def forward_objection(model: object) -> str | None:
    """To `forward` as stages. AdaLoRA is known to add only to the loss."""
    if is_peft(model) and _has_own_forward(model) and model.active_peft_config.peft_type != "ADALORA":
        return adapter_objection(model) or "its PEFT adapter has a forward of its own"
    return adapter_objection(model)


def adapter_loss_objection(model: object) -> str | None:
    if is_peft(model) and _has_own_forward(model) and getattr(model.active_peft_config, "orth_reg_weight", None) != 0:
        return "its PEFT adapter adds a term to the loss"
    return None


def _has_own_forward(model: object) -> bool:
    if not is_peft(model) or model.active_peft_config.is_prompt_learning:
        return False
    return type(model.base_model).forward.__qualname__ not in _PLAIN_FORWARDS
