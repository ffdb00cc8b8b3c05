"""The two kinds of runner, the readout that each uses for a call, and errors for what one of them cannot do."""

import sys
from functools import partial

from transformers.utils import ModelOutput

from shardpipe.engine.call import Call, Value
from shardpipe.engine.hand_built import HandBuiltRunner
from shardpipe.engine.inputs.classified_rows import ClassifiedRows
from shardpipe.engine.inputs.token_rows import TokenRows
from shardpipe.engine.interop.adapters import adds_tokens, has_own_prompt
from shardpipe.engine.language_model import LanguageRunner
from shardpipe.engine.readouts.loss_fn import LanguageLossFn, LossFn
from shardpipe.engine.readouts.losses import LossOutput, TokenLosses
from shardpipe.engine.readouts.model_output import output_readout
from shardpipe.engine.readouts.own_loss import check_row_labels
from shardpipe.engine.readouts.readout import Readout
from shardpipe.engine.readouts.stage_output import StageOutput
from shardpipe.partition.model.tasks import Task

AnyRunner = LanguageRunner | HandBuiltRunner


def run_for_output(runner: AnyRunner, call: Call) -> ModelOutput | Value:
    if isinstance(runner, HandBuiltRunner):
        return runner.run(call, StageOutput)
    if runner.group.spans_processes:
        raise RuntimeError(
            "`model(...)` returns one connected graph, which cannot span ranks: use `forward_backward` or `score`, "
            "with a `loss_fn` to work on the logits."
        )
    return runner.run(call, partial(output_readout, runner))


def run_for_losses(runner: AnyRunner, call: Call) -> LossOutput:
    if isinstance(runner, HandBuiltRunner):
        return runner.run(call, LossFn)
    return runner.run(call, partial(_loss_readout, runner))


def _loss_readout(runner: LanguageRunner, rows: TokenRows) -> Readout[LossOutput]:
    if isinstance(rows, ClassifiedRows) and rows.labels is not None:
        check_row_labels(runner.model, rows)
        return LanguageLossFn(rows, rows.labels)
    return TokenLosses(rows) if rows.call.loss_fn is None else LanguageLossFn(rows)


def of_language_model(runner: AnyRunner) -> LanguageRunner:
    if isinstance(runner, HandBuiltRunner):
        raise TypeError("this needs a transformers causal LM, and these stages are hand-built.")
    return runner


def of_causal_lm(runner: AnyRunner) -> LanguageRunner:
    runner = of_language_model(runner)
    if (task := runner.assembly.anatomy.task) is not Task.LM:
        raise TypeError(f"this model is a {task.noun}, which predicts no tokens: only a causal LM can generate.")
    return runner


def takes_prefix_of(wrapper: object, runner: AnyRunner) -> bool:
    """Whether the cache that a PEFT model hands on is its prefix, and stages can go on from that at any length."""
    if isinstance(runner, HandBuiltRunner) or not adds_tokens(wrapper) or has_own_prompt(wrapper):
        return False
    assembly = runner.current()
    return assembly.past_objection(sys.maxsize) is None and all(each.is_by_token for each in assembly.probes.held)


def check_copyable(runner: AnyRunner) -> None:
    if runner.group.spans_processes:
        raise TypeError("a model that spans ranks cannot be copied or pickled: use `save_pretrained`.")
    if isinstance(runner, LanguageRunner) and runner.plan.offload == "disk":
        raise TypeError("a model whose weights wait on disk cannot be copied or pickled: load it again.")
