"""What a PEFT wrapper adds to a call. Most adapters change only modules, and need nothing here."""

from typing import Any

from torch import Tensor


def _active_config(model: Any) -> Any:
    return model.active_peft_config if "base_model" in model._modules and hasattr(model, "get_base_model") else None


def has_own_prompt(model: Any) -> bool:
    config = _active_config(model)
    if config is None or not config.is_prompt_learning:
        return False
    kind = config.peft_type.value
    if kind not in ("PROMPT_TUNING", "P_TUNING"):
        raise ValueError(
            f"PEFT's {kind} is not supported, as it is not one prompt before every row: use prompt tuning."
        )
    # This is how `disable_adapter()` switches a prompt off.
    return "forward" not in vars(model)


def own_prompt(model: Any) -> Tensor:
    return model.get_prompt(batch_size=1)[0]


def adapter_objection(model: Any) -> str | None:
    """Some adapters look at each call's batch in the wrapper's forward, which stages do not run."""
    config = _active_config(model)
    if config is not None and (
        getattr(config, "alora_invocation_tokens", None) or config.peft_type in ("XLORA", "POLY")
    ):
        return "its PEFT adapter works on the whole batch"
    return None
