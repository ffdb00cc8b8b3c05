"""Chat templates that differ as real ones do, and the unsplit model's loss on rows that are written out by hand."""

import torch

from tests.prompts.tiny_lm import train_tokenizer

_TURNS = "{% for m in messages %}WRITE{% endfor %}{% if add_generation_prompt %}<end>assistant\n{% endif %}"
_TURN = "{{ '<end>' + m.role + '\n' + m.content + '<end>\n' }}"
_FORGETFUL = "{{ '<end>' + m.role + '\n' + m.content.split('</think>')[-1] + '<end>\n' }}"
_MERGED = "{{ ('<end>user\n' if loop.first else '') + m.content + ('\n\n' if m.role == 'system' else '<end>\n') }}"
TEMPLATES = {
    # As SmolLM2, it has a system turn of its own.
    "usual": "{% if messages[0].role != 'system' %}{{ '<end>system\nHelp<end>\n' }}{% endif %}"
    + _TURNS.replace("WRITE", _TURN),
    "forgets thinking": _TURNS.replace("WRITE", _FORGETFUL),  # Qwen3
    "merges system": _TURNS.replace("WRITE", _MERGED),  # Gemma 3
    "drops system": _TURNS.replace("WRITE", "{% if m.role != 'system' %}" + _TURN + "{% endif %}"),
    "refuses system": _TURNS.replace(  # Gemma 2
        "WRITE", "{% if m.role == 'system' %}{{ raise_exception('System role not supported') }}{% endif %}" + _TURN
    ),
    "reads parts": _TURNS.replace("WRITE", _TURN.replace("m.content", "(m.content[0].text or '')")),  # SmolVLM
    "tools": "{% if tools %}{{ tools | tojson }}{% endif %}" + _TURNS.replace("WRITE", _TURN),  # Qwen2.5
    "dated": "{{ strftime_now('%Y') }}" + _TURNS.replace("WRITE", _TURN),  # Llama 3.2
}
TOOLS = [{"type": "function", "function": {"name": "taste", "parameters": {"properties": {"n": {"maximum": 2.5}}}}}]


def chat_tokenizer(template="usual", **options):
    tokenizer = train_tokenizer(**options)
    tokenizer.chat_template = TEMPLATES[template]
    return tokenizer


def messages(*contents, system=None):
    """The user and the assistant take turns."""
    turns = [{"role": ("user", "assistant")[i % 2], "content": content} for i, content in enumerate(contents)]
    return {"messages": [{"role": "system", "content": system}] * (system is not None) + turns}


def embedded(unsplit, tokenizer, written, prompt):
    """`|` marks the prompt's place."""
    before, *after = (
        unsplit.transformer.wte(torch.tensor(ids).long()) for ids in tokenizer(written.split("|")).input_ids
    )
    return torch.cat([before, prompt, *after]) if after else before


def written_loss(unsplit, tokenizer, rows, prompt=None):
    """The mean loss over the targets of `(context, target)` rows."""
    losses = []
    for written, target in rows:
        ids = torch.tensor(tokenizer(target).input_ids)
        embeds = torch.cat([embedded(unsplit, tokenizer, written, prompt), unsplit.transformer.wte(ids)])
        logits = unsplit(inputs_embeds=embeds[None]).logits[0, -len(ids) - 1 : -1]
        losses.append(torch.nn.functional.cross_entropy(logits, ids, reduction="none"))
    return torch.cat(losses).mean().item()


def written_greedy(unsplit, tokenizer, written, new_tokens, prompt=None):
    embeds = embedded(unsplit, tokenizer, written, prompt)[None]
    ids = unsplit.generate(inputs_embeds=embeds, max_new_tokens=new_tokens, do_sample=False, pad_token_id=0)[0]
    return tokenizer.decode(ids, skip_special_tokens=True)
