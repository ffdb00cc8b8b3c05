"""Continuing a text under a prompt that `tune` or `search` saved."""

import warnings
from dataclasses import dataclass, replace
from pathlib import Path

from transformers import PreTrainedTokenizerBase

from shardpipe import ShardedModel
from shardpipe.prompts.data.examples import Example
from shardpipe.prompts.data.template import Template
from shardpipe.prompts.encoding import Encoder, collate_contexts
from shardpipe.prompts.evaluation import GREEDY
from shardpipe.prompts.layout import Layout, read_layout
from shardpipe.prompts.out_folder import PROMPT_TEXT
from shardpipe.prompts.soft_prompt import SoftPrompt
from shardpipe.prompts.task import full_name


@dataclass(frozen=True)
class Saved:
    """A folder's prompt. `layout` is None if the folder does not say how the prompt was used."""

    prompt: SoftPrompt | str | None = None
    layout: Layout | None = None
    base_model: str | None = None


def load_prompt(folder: Path) -> Saved:
    """The text that `search` saved in the folder, or else its soft prompt."""
    layout, kind, model = read_layout(folder) or (None, "text" if (folder / PROMPT_TEXT).is_file() else "soft", None)
    if kind == "text":
        return Saved((folder / PROMPT_TEXT).read_text("utf-8-sig").removesuffix("\n"), layout, model)
    prompt = SoftPrompt.from_pretrained(folder)
    return Saved(prompt, layout, prompt.base_model)


def for_model(layout: Layout, base_model: str | None, name: str, tokenizer: PreTrainedTokenizerBase) -> Layout:
    """Another model than the prompt's gets its own chat template, since it would not know the other's markers."""
    if not base_model or Path(base_model).name in (Path(name).name, Path(full_name(name)).name):
        return layout
    warnings.warn(f"the prompt was tuned for {base_model}, not for {name}.", stacklevel=2)
    return replace(layout, chat_template=None) if tokenizer.chat_template else layout


def with_flags(
    saved: Layout | None, text: str, *, chat: bool, system: str | None, template: str | None
) -> tuple[Layout, str]:
    """The saved layout under the flags of `generate`, and the text in its template."""
    layout = saved or Layout()
    if saved and chat and not saved.chat:
        warnings.warn("the prompt was saved without --chat.", stacklevel=2)
    if layout.system_varies and system is None:
        warnings.warn("the prompt's conversations had several system turns: pass one as --system.", stacklevel=2)
    layout = replace(layout, chat=layout.chat or chat, system=layout.system if system is None else system)
    if template is not None:
        return layout, Template(template).around(text)
    form = Template(layout.template)
    if len(set(form.fields)) > 1:
        if not form.fits(text):
            warnings.warn(f"the prompt's texts had the form {form.source!r}: write TEXT in that form.", stacklevel=2)
        return layout, text
    if form.fits(text) and form.around(text) != text:  # as it must be written for a folder without a layout
        cause = f"TEXT has the form {form.source!r} already, so it is used as it is"
        warnings.warn(f"{cause}: pass that as --template to fill it all the same.", stacklevel=2)
        return layout, text
    return layout, form.around(text)


def continue_text(
    model: ShardedModel,
    tokenizer: PreTrainedTokenizerBase,
    text: str,
    *,
    prompt: SoftPrompt | str | None,
    layout: Layout,
    max_new_tokens: int,
) -> str:
    """The greedy continuation alone, of a text tokenised as in tuning."""
    encoder, example = Encoder(tokenizer, layout), Example(text, "", file="TEXT")
    if isinstance(prompt, str):
        example, prompt = encoder.with_text(example, prompt), None
    elif prompt is not None:
        example = encoder.with_slot(example)
    row = encoder.context(example)
    if not row.ids:
        raise ValueError("TEXT is empty: give the model something to continue.")
    used = len(row.ids) + (0 if prompt is None else len(prompt.weight))
    positions = getattr(model.config.get_text_config(), "max_position_embeddings", None) or 0
    if 0 < positions < used + max_new_tokens:
        raise ValueError(
            f"{used:,} tokens and {max_new_tokens:,} new ones exceed the model's {positions:,} positions: "
            "shorten TEXT or lower --max-new-tokens."
        )
    output = model.generate(**collate_contexts([row]), prompt_embeds=prompt, max_new_tokens=max_new_tokens, **GREEDY)
    # Decoded alone, the new tokens would lose their leading space with some tokenizers.
    start, whole = (
        tokenizer.decode(part, skip_special_tokens=True, clean_up_tokenization_spaces=False)
        for part in (row.ids, output[0].tolist())
    )
    return whole.removeprefix(start)
