"""A trainable prompt, saved in PEFT's prompt-tuning format if it goes where PEFT puts one."""

import json
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Self, TypedDict

import safetensors.torch
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn

from shardpipe.prompts import limits
from shardpipe.prompts.atomic import Files
from shardpipe.prompts.data.examples import Messages, questions
from shardpipe.prompts.layout import Layout, SavedLayout, layout_file, read_layout
from shardpipe.prompts.out_folder import (
    LAYOUT,
    PLACED_WEIGHTS,
    PROMPT_CONFIG,
    PROMPT_WEIGHTS,
    SOFT_PROMPT_FILES,
    other_adapter,
    replace_results,
)
from shardpipe.prompts.ranks import on_first_rank

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

    from shardpipe import ShardedModel

_KEY = "prompt_embeddings"


class PromptInputs(TypedDict):
    input_ids: Tensor
    attention_mask: Tensor
    prompt_at: Tensor
    prompt_embeds: "SoftPrompt"


class SoftPrompt(nn.Module):
    """Embeddings to put into every row, as `prompt_embeds=`. Its one parameter is `weight`.

    Args:
        tensor: `[length, hidden]`. `weight` is an fp32 copy of it.
        base_model: The model's name, for the saved config.
        layout: Another prompt's `layout`, to go in the same place. By default the prompt goes at the start.
    """

    def __init__(self, tensor: Tensor, *, base_model: str | None = None, layout: Layout | None = None) -> None:
        super().__init__()
        if tensor.ndim != 2 or tensor.numel() == 0 or not tensor.is_floating_point():
            raise ValueError(
                f"a soft prompt is a floating-point [length, hidden] tensor, not {tensor.dtype} {list(tensor.shape)}. "
                "For token ids, pass model.embed(ids)."
            )
        self.weight = nn.Parameter(tensor.detach().to(torch.float32, copy=True).contiguous())
        self.base_model = base_model
        self.layout = layout or Layout()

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
        folder = Path(directory)
        layout, kind, _ = read_layout(folder) or SavedLayout(Layout(), "soft")
        if kind != "soft":
            raise ValueError(f"{folder} holds a prompt of text, from a search: read its prompt.txt.")
        if layout.prompt_at != "start":
            if (folder / PROMPT_CONFIG).exists():
                cause = f"{folder} holds two prompts: delete {PROMPT_CONFIG} to keep the one at {layout.prompt_at!r}"
                raise ValueError(f"{cause}, or {LAYOUT} to keep PEFT's.")
            weight, metadata = _read_weights(folder / PLACED_WEIGHTS, "Copy the whole folder.")
            return cls(weight, base_model=metadata.get("base_model") or None, layout=layout)
        config, path = _read_config(folder), folder / PROMPT_WEIGHTS
        weight, _ = _read_weights(path, "In PEFT, save with safe_serialization=True.")
        prompt = cls(weight, base_model=config.get("base_model_name_or_path"), layout=layout)
        if len(prompt.weight) != (expected := config.get("num_virtual_tokens")):
            raise ValueError(f"{path} has {len(prompt.weight)} tokens, but {PROMPT_CONFIG} says {expected}.")
        return prompt

    def save_pretrained(self, directory: str | os.PathLike[str]) -> None:
        """Save the prompt and its layout. `peft.PeftModel.from_pretrained` loads it only if it goes at the start.

        Args:
            directory: The folder, which must not hold another kind of adapter.
        """
        folder = Path(directory)
        if kind := other_adapter(folder):
            raise FileExistsError(
                f"{folder} holds a {kind} adapter, which a prompt would replace: choose another folder."
            )
        folder.mkdir(parents=True, exist_ok=True)
        replace_results(folder, prompt_files(self), among=SOFT_PROMPT_FILES)

    def inputs(
        self, tokenizer: "PreTrainedTokenizerBase", texts: str | Iterable[str | Messages | Mapping[str, object]]
    ) -> PromptInputs:
        """The keywords for `model.generate` that put this prompt and the texts as they stood in tuning.

        Args:
            tokenizer: The model's tokenizer.
            texts: A text, or a list of texts and of conversations that end with a user's turn. The layout's template is
                filled with each, unless it has several fields. The rows are padded on the left. A conversation may
                be a mapping with `messages`, `system` and `tools`.
        """
        from shardpipe.prompts.encoding import Encoder, collate_contexts  # These take seconds to import.

        encoder, asked = Encoder(tokenizer, self.layout), questions(texts, self.layout.template)
        encoder.check_turns(asked)
        return {**collate_contexts([encoder.context(encoder.with_slot(each)) for each in asked]), "prompt_embeds": self}

    def forward(self) -> Tensor:
        """Returns `weight`."""
        return self.weight

    def extra_repr(self) -> str:
        place = "" if self.layout.prompt_at == "start" else f", prompt_at={self.layout.prompt_at!r}"
        return f"length={self.weight.shape[0]}, hidden={self.weight.shape[1]}{place}"


def prompt_files(prompt: SoftPrompt) -> Files:
    """PEFT ignores keys and files that it does not know, so only the lack of its own files can make it refuse."""
    weights = {_KEY: prompt.weight.detach().float().cpu().contiguous()}
    layout = layout_file(prompt.layout, "soft")
    if prompt.layout.prompt_at != "start":
        return {PLACED_WEIGHTS: safetensors.torch.save(weights, {"base_model": prompt.base_model or ""}), **layout}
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
    return {
        PROMPT_WEIGHTS: safetensors.torch.save(weights, metadata={"format": "pt"}),
        PROMPT_CONFIG: json.dumps(config, indent=2) + "\n",
        **layout,
    }


def _read_weights(path: Path, remedy: str) -> tuple[Tensor, dict[str, str]]:
    if not path.is_file():
        raise FileNotFoundError(f"{path} is missing. {remedy}")
    try:
        with safe_open(path, framework="pt") as file:
            if (keys := sorted(file.keys())) != [_KEY]:
                raise ValueError(f"{path} holds {keys[:5]}, where a soft prompt has only {_KEY!r}.")
            return file.get_tensor(_KEY), file.metadata() or {}
    except SafetensorError as error:
        raise ValueError(f"{path} is damaged or cut short ({error}).") from error


class _Config(TypedDict, total=False):
    """What is read from PEFT's config."""

    base_model_name_or_path: str | None
    num_virtual_tokens: int


def _read_config(folder: Path) -> _Config:
    path = folder / PROMPT_CONFIG
    if not path.is_file():
        missing = folder / LAYOUT if (folder / PLACED_WEIGHTS).exists() else path
        raise FileNotFoundError(f"{folder} is not a saved prompt: there is no {missing}.")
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
