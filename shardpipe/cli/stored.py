"""What can be known of a model before its weights load."""

import json
import os
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from transformers import PreTrainedConfig, PreTrainedTokenizerBase

_NONE_IF_ABSENT = {f"_raise_exceptions_for_{kind}": False for kind in ("missing_entries", "connection_errors")}


def stored_config(name: str) -> "PreTrainedConfig | None":
    """For an adapter, its base model's. None if it cannot be read: loading then says what is wrong."""
    from transformers import AutoConfig

    with suppress(OSError, ValueError, KeyError):
        base, revision = _base_model(os.path.expanduser(name))
        return AutoConfig.from_pretrained(base, revision=revision, trust_remote_code=False)
    return None


def stored_tokenizer(name: str) -> "PreTrainedTokenizerBase":
    """An adapter seldom has a tokenizer, and then gets its base model's."""
    from transformers import AutoTokenizer
    from transformers.utils import cached_file

    own = os.path.expanduser(name)
    source, revision = _base_model(own)
    if source != own and cached_file(own, "tokenizer_config.json", **_NONE_IF_ABSENT):
        source, revision = own, None
    absent = f"{source} has no tokenizer: save one there with tokenizer.save_pretrained."
    try:
        tokenizer = AutoTokenizer.from_pretrained(source, revision=revision, trust_remote_code=False)
    except ValueError as error:
        if os.path.isdir(source) and not any(Path(source).glob("tokenizer*")):
            raise ValueError(absent) from error
        raise ValueError(f"the tokenizer of {source} cannot be read ({error}): copy or download it again.") from error
    if len(tokenizer) <= len(tokenizer.all_special_ids):  # what transformers makes of a folder without one
        raise ValueError(absent)
    return tokenizer


def _base_model(name: str) -> tuple[str, str | None]:
    """The model that an adapter names, and the revision that it pins. Any other model is its own base."""
    from transformers.utils import find_adapter_config_file

    if Path(name, "config.json").is_file() or not (adapter := find_adapter_config_file(name)):
        return name, None
    settings = json.loads(Path(adapter).read_bytes())
    return str(settings["base_model_name_or_path"]), settings.get("revision")
