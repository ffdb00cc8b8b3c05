"""The three kinds of runner, and the errors for asking one to do what only another can."""

from shardpipe.engine.hand_built import ChainRunner
from shardpipe.engine.local import LocalRunner
from shardpipe.engine.ranks.mesh_group import RankRunner

AnyRunner = LocalRunner | RankRunner | ChainRunner


def of_language_model(runner: AnyRunner) -> LocalRunner | RankRunner:
    if isinstance(runner, ChainRunner):
        raise TypeError("this needs a transformers causal LM, and these stages are hand-built.")
    return runner


def of_one_graph(runner: AnyRunner) -> LocalRunner | ChainRunner:
    if isinstance(runner, RankRunner):
        raise RuntimeError(
            "`model(...)` returns one connected graph, which cannot span ranks: use `forward_backward` or `score`, "
            "with a `loss_fn` to work on the logits."
        )
    return runner


def check_copyable(runner: AnyRunner) -> None:
    if isinstance(runner, RankRunner):
        raise TypeError("a model that spans ranks cannot be copied or pickled: use `save_pretrained`.")
    if isinstance(runner, LocalRunner) and runner.plan.offload == "disk":
        raise TypeError("a model whose weights wait on disk cannot be copied or pickled: load it again.")
