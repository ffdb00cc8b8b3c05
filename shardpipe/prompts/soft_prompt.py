"""A trainable prompt, saved in PEFT's prompt-tuning format."""

import json
import os
from pathlib import Path
from typing import TYPE_CHECKING, Self, TypedDict

import safetensors.torch
import torch
from safetensors import SafetensorError
from torch import Tensor, nn

from shardpipe.prompts import limits
from shardpipe.prompts.atomic import Files, write_together
from shardpipe.prompts.out_folder import PROMPT_CONFIG, PROMPT_WEIGHTS, other_adapter
from shardpipe.prompts.ranks import on_first_rank

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

    from shardpipe import ShardedModel

_KEY = "prompt_embeddings"


class SoftPrompt(nn.Module):
    """Embeddings to put into every row, as `prompt_embeds=`. Its one parameter is `weight`.

    Args:
        tensor: `[length, hidden]`. `weight` is an fp32 copy of it.
        base_model: The model's name, for the saved config.
    """

    def __init__(self, tensor: Tensor, *, base_model: str | None = None) -> None:
        super().__init__()
        if tensor.ndim != 2 or tensor.numel() == 0 or not tensor.is_floating_point():
            raise ValueError(
                f"a soft prompt is a floating-point [length, hidden] tensor, not {tensor.dtype} {list(tensor.shape)}. "
                "For token ids, pass model.embed(ids)."
            )
        self.weight = nn.Parameter(tensor.detach().to(torch.float32, copy=True).contiguous())
        self.base_model = base_model

    @classmethod
    def from_vocab(cls, model: "ShardedModel", length: int, *, seed: int | None = None) -> Self:
        """The embeddings of random tokens.

        Args:
            model: The sharded model that embeds them.
            length: How many tokens.
            seed: Decides which. By default they are drawn from torch's generator, on rank 0.
        """
        length = limits.count("prompt_length", length)
        generator = None if seed is None else torch.Generator().manual_seed(limits.seed(seed))
        vocab_size = model.config.get_text_config().vocab_size
        return cls._from_ids(model, on_first_rank(lambda: torch.randint(vocab_size, (length,), generator=generator)))

    @classmethod
    def from_text(
        cls, model: "ShardedModel", tokenizer: "PreTrainedTokenizerBase", text: str, length: int | None = None
    ) -> Self:
        """The embeddings of a text's tokens.

        Args:
            model: The sharded model that embeds them.
            tokenizer: That model's tokenizer.
            text: The text. No special tokens are added to it.
            length: As in PEFT, the tokens are repeated or cut to make up this many. By default each is used once.
        """
        ids = tokenizer(text, add_special_tokens=False)["input_ids"]
        if not ids:
            raise ValueError(f"the text {text!r} has no tokens to start a prompt from.")
        if length is not None:
            ids = [ids[i % len(ids)] for i in range(limits.count("prompt_length", length))]
        return cls._from_ids(model, torch.tensor(ids))

    @classmethod
    def _from_ids(cls, model: "ShardedModel", ids: Tensor) -> Self:
        with torch.no_grad():
            return cls(model.embed(ids[None])[0], base_model=model.name_or_path or None)

    @classmethod
    def from_pretrained(cls, directory: str | os.PathLike[str]) -> Self:
        """Load a prompt.

        Args:
            directory: A local folder written by `save_pretrained`, or by a PEFT prompt-tuning model.
        """
        config = _read_config(Path(directory))
        path = Path(directory) / PROMPT_WEIGHTS
        if not path.is_file():
            raise FileNotFoundError(f"{path} is missing. In PEFT, save with safe_serialization=True.")
        try:
            tensors = safetensors.torch.load(path.read_bytes())
        except SafetensorError as error:
            raise ValueError(f"{path} is damaged or cut short ({error}).") from error
        if set(tensors) != {_KEY}:
            raise ValueError(f"{path} holds {sorted(tensors)[:5]}, where a soft prompt has only {_KEY!r}.")
        prompt = cls(tensors[_KEY], base_model=config.get("base_model_name_or_path"))
        if len(prompt.weight) != (expected := config.get("num_virtual_tokens")):
            raise ValueError(f"{path} has {len(prompt.weight)} tokens, but {PROMPT_CONFIG} says {expected}.")
        return prompt

    def save_pretrained(self, directory: str | os.PathLike[str]) -> None:
        """Save the prompt so that `peft.PeftModel.from_pretrained` loads it too.

        Args:
            directory: The folder, which must not hold another kind of adapter.
        """
        folder = Path(directory)
        if kind := other_adapter(folder):
            raise FileExistsError(
                f"{folder} holds a {kind} adapter, which a prompt would replace: choose another folder."
            )
        folder.mkdir(parents=True, exist_ok=True)
        write_together(folder, prompt_files(self))

    def forward(self) -> Tensor:
        """Returns `weight`."""
        return self.weight

    def extra_repr(self) -> str:
        return f"length={self.weight.shape[0]}, hidden={self.weight.shape[1]}"


def prompt_files(prompt: SoftPrompt) -> Files:
    length, hidden = prompt.weight.shape
    config = {
        "peft_type": "PROMPT_TUNING",
        "task_type": "CAUSAL_LM",  # without it PEFT loads the prompt and then ignores it
        "base_model_name_or_path": prompt.base_model,
        "num_virtual_tokens": length,
        "token_dim": hidden,
        "num_transformer_submodules": 1,
        "inference_mode": True,
    }
    weights = {_KEY: prompt.weight.detach().float().cpu().contiguous()}
    return {
        PROMPT_WEIGHTS: safetensors.torch.save(weights, metadata={"format": "pt"}),
        PROMPT_CONFIG: json.dumps(config, indent=2) + "\n",
    }


class _Config(TypedDict, total=False):
    """What is read from PEFT's config."""

    base_model_name_or_path: str | None
    num_virtual_tokens: int


def _read_config(folder: Path) -> _Config:
    path = folder / PROMPT_CONFIG
    if not path.is_file():
        raise FileNotFoundError(f"{folder} is not a saved prompt: there is no {path}.")
    try:
        config = json.loads(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"{path} is not valid JSON ({error}).") from error
    # Prefix tuning saves under the same key, with another meaning.
    if (kind := config.get("peft_type") if isinstance(config, dict) else None) != "PROMPT_TUNING":
        raise ValueError(f"{path} has peft_type {kind!r}, and a soft prompt has 'PROMPT_TUNING'.")
    if (task := config.get("task_type")) not in ("CAUSAL_LM", None):
        raise ValueError(f"{path} is a prompt for the task {task!r}, not for a causal language model.")
    return config
