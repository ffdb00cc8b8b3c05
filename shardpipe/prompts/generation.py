"""Continuing a text under a prompt that `tune` or `search` saved."""

import warnings
from pathlib import Path

import torch
from transformers import PreTrainedTokenizerBase

from shardpipe import ShardedModel
from shardpipe.prompts.encoding import Encoder
from shardpipe.prompts.out_folder import PROMPT_TEXT
from shardpipe.prompts.soft_prompt import SoftPrompt
from shardpipe.prompts.text_prompt import with_prompt


def load_prompt(folder: Path) -> SoftPrompt | str:
    """The text that `search` saved in the folder, or else its soft prompt."""
    if (folder / PROMPT_TEXT).is_file():
        return (folder / PROMPT_TEXT).read_text("utf-8-sig").removesuffix("\n")
    return SoftPrompt.from_pretrained(folder)


def continue_text(
    model: ShardedModel,
    tokenizer: PreTrainedTokenizerBase,
    text: str,
    *,
    prompt: SoftPrompt | str | None,
    chat: bool,
    max_new_tokens: int,
) -> str:
    """The greedy continuation alone, of a text tokenised as in tuning."""
    if isinstance(prompt, str):
        text, prompt = with_prompt(prompt, text), None
    elif prompt is not None and prompt.base_model and Path(prompt.base_model).name != Path(model.name_or_path).name:
        warnings.warn(f"the prompt was tuned for {prompt.base_model}, not for {model.name_or_path}.", stacklevel=2)
    ids = Encoder(tokenizer, chat=chat).text_ids(text)
    if not ids:
        raise ValueError("TEXT is empty: give the model something to continue.")
    used = len(ids) + (0 if prompt is None else len(prompt.weight))
    positions = getattr(model.config.get_text_config(), "max_position_embeddings", None) or 0
    if 0 < positions < used + max_new_tokens:
        raise ValueError(
            f"{used:,} tokens and {max_new_tokens:,} new ones exceed the model's {positions:,} positions: "
            "shorten TEXT or lower --max-new-tokens."
        )
    input_ids = torch.tensor([ids])
    output = model.generate(
        input_ids,
        attention_mask=torch.ones_like(input_ids),
        prompt_embeds=prompt,
        max_new_tokens=max_new_tokens,
        do_sample=False,
        num_beams=1,  # A checkpoint's own settings may ask otherwise.
        repetition_penalty=1.0,
        no_repeat_ngram_size=0,
    )[0].tolist()
    # Decoded alone, the new tokens would lose their leading space with some tokenizers.
    start, whole = (
        tokenizer.decode(part, skip_special_tokens=True, clean_up_tokenization_spaces=False) for part in (ids, output)
    )
    return whole.removeprefix(start)
