"""What a PEFT wrapper adds to a call. Most adapters change only modules, and need nothing here."""

from typing import TYPE_CHECKING, TypeGuard, TypeVar

from torch import Tensor, nn
from transformers import Cache

from shardpipe.compat.peft_models import LanguageModel, is_peft
from shardpipe.compat.vision import has_pixels
from shardpipe.engine.inputs.caches import cache_in
from shardpipe.engine.inputs.past import Past
from shardpipe.partition.model.anatomy import CACHE_NAMES

if TYPE_CHECKING:
    from peft import PeftModel

_PROMPTS, _PREFIXES = ("PROMPT_TUNING", "P_TUNING"), ("PREFIX_TUNING", "CARTRIDGE")
_Given = TypeVar("_Given")
_PLAIN_FORWARDS = ("BaseTuner.forward", nn.Module.forward.__qualname__)  # With the second, a tuner borrows the model's.


def adds_tokens(model: object) -> "TypeGuard[PeftModel]":
    """Whether it is a PEFT model that puts a prompt or a prefix before every row."""
    if not is_peft(model) or not model.active_peft_config.is_prompt_learning:
        return False
    kind = model.active_peft_config.peft_type.value
    if kind not in (*_PROMPTS, *_PREFIXES):
        raise ValueError(
            f"PEFT's {kind} is not supported, as it is not one prompt before every row: use prompt tuning."
        )
    # `disable_adapter()` switches a prompt off by putting the base model's forward in the wrapper's place.
    return model.forward != model.base_model.forward


def has_own_prompt(model: object) -> bool:
    return adds_tokens(model) and model.active_peft_config.peft_type.value in _PROMPTS


def outer_prefix(wrapper: object, given: _Given) -> _Given | Past:
    """As `outer_prompt`, for the keys and values of prefix tuning."""
    if not adds_tokens(wrapper):
        return given
    if given is not None:
        raise ValueError("this PEFT model puts a prompt or prefix of its own before every row: leave out `prefix`.")
    if has_own_prompt(wrapper):
        return given
    return Past.of_cache(wrapper.get_prompt(batch_size=1), wrapper.active_peft_config.num_virtual_tokens)


def with_prefix_of(wrapper: "PeftModel", arguments: dict[str, object]) -> dict[str, object]:
    """The arguments that `wrapper` has made for the model under it, with a prefix in place of their cache, if possible.

    PEFT gives each row the same keys, and puts their columns before the mask and the positions.
    """
    cache, mask, positions = cache_in(arguments), arguments.get("attention_mask"), arguments.get("position_ids")
    length = wrapper.active_peft_config.num_virtual_tokens
    is_plain = positions is None and (mask is None or (isinstance(mask, Tensor) and mask.ndim == 2))
    if not isinstance(cache, Cache) or not is_plain or arguments.get("use_cache") or has_pixels(arguments):
        return arguments
    own = {
        "prefix": Past.of_cache(cache, length),
        "attention_mask": mask[:, length:] if isinstance(mask, Tensor) else None,
    }
    return {name: value for name, value in arguments.items() if name not in CACHE_NAMES} | own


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
