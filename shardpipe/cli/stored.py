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
    from transformers.utils import find_adapter_config_file

    name = os.path.expanduser(name)
    with suppress(OSError, ValueError, KeyError):
        if not Path(name, "config.json").is_file() and (adapter := find_adapter_config_file(name)):
            name = str(json.loads(Path(adapter).read_text())["base_model_name_or_path"])
        return AutoConfig.from_pretrained(name, trust_remote_code=False)
    return None


def stored_tokenizer(name: str, base_model: str) -> "PreTrainedTokenizerBase":
    """An adapter seldom has a tokenizer, and then gets its base model's."""
    from transformers import AutoTokenizer
    from transformers.utils import cached_file

    own = os.path.expanduser(name)
    has_own = own == base_model or cached_file(own, "tokenizer_config.json", **_NONE_IF_ABSENT)
    source = own if has_own else base_model
    absent = f"{source} has no tokenizer: save one there with tokenizer.save_pretrained."
    try:
        tokenizer = AutoTokenizer.from_pretrained(source, trust_remote_code=False)
    except ValueError as error:
        if os.path.isdir(source) and not any(Path(source).glob("tokenizer*")):
            raise ValueError(absent) from error
        raise ValueError(f"the tokenizer of {source} cannot be read ({error}): copy or download it again.") from error
    if len(tokenizer) <= len(tokenizer.all_special_ids):  # what transformers makes of a folder without one
        raise ValueError(absent)
    return tokenizer
