"""`model.prefill`: an ordinary call on one row, whose state is kept."""

from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from shardpipe.engine.call import Call
from shardpipe.engine.ends import embed
from shardpipe.engine.inputs.past import Past
from shardpipe.engine.inputs.reading import as_tensors
from shardpipe.engine.inputs.token_rows import TokenRows
from shardpipe.engine.interop.adapters import adds_tokens
from shardpipe.engine.language_model import LanguageRunner
from shardpipe.engine.prefix import Prefix
from shardpipe.engine.readouts.next_logits import NextLogits
from shardpipe.partition.model.provenance import Provenance
from shardpipe.partition.model.stage_cache import Entry
from shardpipe.partition.rules import PIPELINE


@torch.no_grad()
def prefill(runner: LanguageRunner, call: Call, given: object) -> Prefix:
    ids = as_tensors({"input_ids": given})["input_ids"]
    if not isinstance(ids, Tensor) or not ids.numel() or ids.shape[:-1] not in ((), (1,)) or ids.is_floating_point():
        found = f"has shape {tuple(ids.shape)} and {ids.dtype}" if isinstance(ids, Tensor) else "is no tensor"
        raise ValueError(f"`input_ids` {found}: give `prefill` the token ids of one context, [tokens] or [1, tokens].")
    if runner.controls.observers():
        raise RuntimeError("`capture` and `intervene` cannot reach a prefix: call `prefill` before the `with`.")
    if adds_tokens(runner.model):
        raise ValueError("this PEFT model puts a prompt or prefix of its own before every row, so it cannot keep one.")
    ids, state = ids.reshape(1, -1), dict[Entry, Tensor]()
    if ids.shape[1] > 1:
        kept = runner.run(replace(call, inputs={"input_ids": ids[:, :-1]}), partial(_readout, runner))
        while kept.states:
            state |= _joined(kept.states.popitem()[1], ids.shape[1] - 1)
    last = embed(runner, ids[0, -1:], None)
    with torch.inference_mode(False):
        past = Past(state, ids.shape[1] - 1, last.clone(), ids[0].tolist())
        return Prefix._of(past, Provenance.of(runner.assembly.anatomy), is_whole=not runner.group.spans_processes)


def _readout(runner: LanguageRunner, rows: TokenRows) -> NextLogits:
    readout = NextLogits(rows, keeps_state=True)
    decision = runner.decide(rows, readout.needs)
    reason = decision.reasons.get(PIPELINE) or rows.assembly.past_objection(rows.batch.longest + 1)
    if reason := reason or (None if rows.seeds is None else "dropout is active; call `model.eval()` first"):
        raise ValueError(f"`prefill` cannot keep this context's state, because {reason}.")
    return readout


def _joined(states: list[dict[Entry, Tensor]], length: int) -> dict[Entry, Tensor]:
    """The state of one row of `length` tokens, from those of its chunks."""
    result = {}
    with torch.inference_mode(False):
        for entry in list(states[-1]):
            parts = [state.pop(entry) for state in states]
            result[entry] = (torch.cat(parts, -2)[..., :length, :] if entry.held.is_by_token else parts[-1]).clone()
    return result
