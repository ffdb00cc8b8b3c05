"""What each rank runs. Every rank checks its own results against its own copy of the unsplit model."""

import copy
import os
import random
import signal
import sys
from contextlib import ExitStack, nullcontext
from functools import cache
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from transformers import AutoModelForCausalLM, AutoTokenizer

from shardpipe import ShardedModel, search_prompt, tune_prompt
from shardpipe.engine.ranks import link
from shardpipe.engine.ranks.communicator import Communicator, RankError
from tests import layouts
from tests.experiments import alone, opened, random_experiment
from tests.forests import distinct_tokens, grown_rows, padded
from tests.generating import assert_rows_generate_alone, left_padded
from tests.oracle import (
    assert_close,
    assert_same_gradients,
    make_batch,
    make_prompt,
    rows_alone,
    take_gradients,
    with_embeds,
)
from tests.prompts.tiny_lm import PAIRS


@cache
def mesh_of(shape):
    return init_device_mesh("cpu", shape, mesh_dim_names=("dp", "pp")[-len(shape) :])


def load(folder, shape, **options):
    sharded = ShardedModel.from_pretrained(folder, mesh=mesh_of(shape), **{"trainable": True, **options})
    return sharded, AutoModelForCausalLM.from_pretrained(folder)


_load_once = cache(load)


def reused(folder, shape):
    """As `load`, for scenarios that change no weight or module. Loading is half of a short scenario's time."""
    sharded, unsplit = _load_once(folder, shape)
    sharded.recompute = False
    sharded.zero_grad()
    unsplit.zero_grad()
    return sharded, unsplit


def held(sharded):
    return {name: weight for name, weight in sharded.named_parameters() if not weight.is_meta}


def assert_own_gradients(sharded, expected, tolerance=1e-4, **leaves):
    """Those of this rank's weights, and of the leaves."""
    own = {name: grad for name, grad in expected.items() if name in held(sharded) or name in leaves}
    assert_same_gradients(take_gradients(sharded, **leaves), own, tolerance)


def assert_matches(sharded, unsplit, batch, **options):
    leaves = {name: batch.get(name) for name in ("prompt_embeds", "inputs_embeds")}
    expected = rows_alone(unsplit, **batch)
    expected.loss.backward()
    gradients = take_gradients(unsplit, **leaves)
    for result in (sharded.forward_backward(**batch, **options), sharded.score(**batch, **options)):
        assert_close(result.loss, expected.loss)
        assert_close(result.token_losses, expected.token_losses)
        assert result.row_counts.tolist() == expected.row_counts.tolist()
    assert_own_gradients(sharded, gradients, **leaves)
    return result.token_losses.tolist()


def losses_and_gradients(folder, shape):
    sharded, unsplit = reused(folder, shape)
    prompt = make_prompt(unsplit)
    common = make_batch((9, 9, 8))
    common["input_ids"][:, :5] = 7
    results = [
        assert_matches(sharded, unsplit, make_batch(), micro_batch_size=2),
        assert_matches(sharded, unsplit, {**make_batch(side="left"), "prompt_embeds": prompt}),
        assert_matches(sharded, unsplit, {**with_embeds(unsplit, make_batch((6,))), "prompt_embeds": prompt}),
        assert_matches(sharded, unsplit, common),
    ]
    sharded.recompute = True
    results.append(assert_matches(sharded, unsplit, with_embeds(unsplit, make_batch((4, 11, 7)))))
    return results, list(held(sharded))


def token_chunks(folder, shape):
    sharded, unsplit = reused(folder, shape)
    with layouts.forced(layouts.chunks_of_three):
        assert_matches(sharded, unsplit, {**make_batch((14,)), "prompt_embeds": make_prompt(unsplit, 4)})


def lent_heads_and_packs(folder, shape):
    sharded, unsplit = reused(folder, shape)
    for layout in (layouts.single_rows, layouts.chunks_of_three, layouts.two_packs):
        with layouts.forced(layout, lend=True) as used:
            assert_matches(sharded, unsplit, {**make_batch(), "prompt_embeds": make_prompt(unsplit, 4)})
        assert all(any(micro_batch.lent_head for micro_batch in each.micro_batches) for each in used)
        assert bool(used) == (not sharded.transformer.ln_f.weight.is_meta)  # The last stage lays out.


def trees_groups_and_a_row_that_is_not_finite(folder, shape):
    (sharded, unsplit), rng = reused(folder, shape), random.Random(0)
    rows = sorted(grown_rows(rng, [(4, 40), (2, 6), (3, range(2, 9))]))
    batch, groups, prompt = padded(rng, rows), torch.arange(24) // 6, make_prompt(unsplit)
    batch |= {"labels": batch["input_ids"], "prompt_embeds": prompt, "prompt_at": 30}
    with sharded.profile() as profile:
        assert_matches(sharded, unsplit, batch)

    def relative(token_losses):
        return token_losses.sum(1).view(-1, 6).div(20).log_softmax(1).flatten()

    expected = relative(rows_alone(unsplit, **batch).token_losses)
    expected.mean().backward()
    gradients = take_gradients(unsplit, prompt=prompt)
    result = sharded.forward_backward(**batch, loss_fn=lambda out, _: relative(out.token_losses), groups=groups)
    assert_close(result.row_losses, expected)
    assert_own_gradients(sharded, gradients, prompt=prompt)

    spoilt = with_embeds(unsplit, make_batch(labelled=1))
    spoilt["inputs_embeds"].data[1, 0] = torch.nan
    with layouts.forced(layouts.one_pack), pytest.warns(UserWarning, match="not finite"):
        assert sharded.score(**spoilt).row_losses.isfinite().tolist() == [True, False, True, True, True]
    return profile.tokens_computed / 2 / distinct_tokens(rows, len(prompt), [30] * 24)


def a_head_replaced_on_one_rank(folder, shape, stage):
    """That rank alone would see that the head cannot be lent."""
    sharded, unsplit = load(folder, shape)
    if dist.get_rank() == stage:
        sharded.lm_head.__class__ = type("OwnLinear", (torch.nn.Linear,), {})
        sharded.module.lm_head = copy.copy(sharded.lm_head)
    with layouts.forced(layouts.single_rows, lend=True):
        assert_matches(sharded, unsplit, {**make_batch(), "prompt_embeds": make_prompt(unsplit, 4)})


def three_steps(folder, shape, saved):
    sharded, unsplit = load(folder, shape)
    optimizers = [torch.optim.SGD(model.parameters(), lr=0.5, momentum=0.9) for model in (sharded, unsplit)]
    for step in range(3):
        for part in range(2):  # Accumulated: an earlier call's gradient must not be summed over the ranks again.
            batch = make_batch([(9, 3, 12), (5,), (4, 4, 8, 2, 6)][step], seed=2 * step + part)
            sharded.forward_backward(**batch)
            rows_alone(unsplit, **batch).loss.backward()
        norm = sharded.clip_grad_norm_(0.5)
        assert norm > 0.5
        assert_close(norm, torch.nn.utils.clip_grad_norm_(unsplit.parameters(), 0.5))
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    sharded.save_pretrained(saved)
    reloaded = AutoModelForCausalLM.from_pretrained(saved)
    for name, weight in unsplit.named_parameters():
        assert_close(reloaded.get_parameter(name), weight, name=name)
    for name, weight in held(sharded).items():  # So the copies on other replicas, and tied ones, have the same bits.
        assert torch.equal(weight, reloaded.get_parameter(name)), name


def dropout(folder, shape):
    sharded, whole = load(folder, shape, recompute=True)
    whole = ShardedModel(whole.train(), stages=["cpu"])
    prompt = make_prompt(whole)
    batch = {**make_batch(side="left"), "prompt_embeds": prompt}
    torch.manual_seed(5)
    expected = whole.forward_backward(**batch)
    gradients = take_gradients(whole, prompt=prompt)
    assert abs(expected.loss - whole.eval().score(**batch).loss) > 1e-3
    torch.manual_seed(5 + dist.get_rank())  # Only rank 0's generator counts.
    assert_close(sharded.train().forward_backward(**batch).token_losses, expected.token_losses, 1e-5)
    assert_own_gradients(sharded, gradients, prompt=prompt)


def custom_loss_and_taps(folder, shape, lengths):
    sharded, unsplit = load(folder, shape, stages=[range(0, 1), range(1, 4)] if shape[-1] == 2 else None)
    whole = ShardedModel(unsplit, stages=["cpu"])
    batch, generator = make_batch(lengths, "left"), torch.Generator().manual_seed(0)
    steer, probe = (torch.randn(size, generator=generator).requires_grad_() for size in (64, 128))

    def run(model):
        with model.intervene("h.0", lambda x, rows: x + steer), model.capture("mlp", grad=True) as acts:
            result = model.forward_backward(**batch, loss_fn=lambda out, rows: (out.logits @ probe).square().sum(1))
        return result, acts

    expected, wanted = run(whole)
    gradients = take_gradients(whole, steer=steer, probe=probe)
    result, acts = run(sharded)
    assert_close(result.row_losses, expected.row_losses)
    for name in acts:
        assert_close(acts[name], wanted[name])
        assert_close(acts.grads[name], wanted.grads[name])
    stage = dist.get_rank() % shape[-1]
    own = {"steer": steer} if stage == 0 else {"probe": probe} if stage == shape[-1] - 1 else {}
    assert_own_gradients(sharded, gradients, **own)
    return list(acts)


def one_tensor_on_several_stages(folder, shape):
    sharded, unsplit = load(folder, shape, trainable=False)
    vector, prompt = make_prompt(unsplit, 1, seed=3), make_prompt(unsplit)

    def run(model, steer):
        with model.intervene("mlp", lambda x, rows: x + steer):
            model.forward_backward(
                **make_batch(),
                prompt_embeds=prompt,
                loss_fn=lambda out, rows: out.logits.square().mean((1, 2)) + prompt.square().sum(),
            )
        return take_gradients(model, vector=vector, prompt=prompt)

    whole = ShardedModel(unsplit.requires_grad_(False), stages=["cpu"])
    expected = run(whole, whole.replicate(vector.tanh())["cpu"])
    assert_same_gradients(run(sharded, sharded.replicate(vector.tanh())["cpu"]), expected)
    with pytest.raises(RankError, match="replicate"):
        run(sharded, vector)


@torch.no_grad()
def generation(folder, shape):
    sharded, unsplit = reused(folder, shape)
    batch = make_batch((7, 3), "left")
    options = {"attention_mask": batch["attention_mask"], "max_new_tokens": 6, "do_sample": False, "pad_token_id": 1}
    assert torch.equal(sharded.generate(batch["input_ids"], **options), unsplit.generate(batch["input_ids"], **options))
    start, ids = torch.tensor([[11, 12, 13]]), batch["input_ids"][:1]
    del options["attention_mask"]
    with_prompt = sharded.generate(ids, prompt_embeds=sharded.embed(start[0]), **options)
    assert torch.equal(with_prompt, unsplit.generate(torch.cat([start, ids], 1), **options)[:, 3:])
    assert_rows_generate_alone(sharded, unsplit, left_padded(), [3, 2, 0])
    assert_rows_generate_alone(sharded, unsplit, left_padded(), no_repeat_ngram_size=1)
    assert_rows_generate_alone(sharded, unsplit, left_padded(), num_beams=2)
    _sampling(sharded, unsplit)


def _sampling(sharded, unsplit):
    """The first rank's generator and criteria decide, and an error in one rank's processor ends the call on all."""
    batch, rank = left_padded((7, 2, 5)), dist.get_rank()
    options = {"do_sample": True, "top_p": 0.9, "num_return_sequences": 2, "max_new_tokens": 6, "pad_token_id": 1}
    options |= {"repetition_penalty": 1.0, "eos_token_id": list(range(40))}  # Rows end at different steps.
    torch.manual_seed(0)
    expected = unsplit.generate(**batch, **options)
    torch.manual_seed(rank)
    with sharded.capture(sharded.block_names[3], steps=True) as acts:
        assert torch.equal(sharded.generate(**batch, **options), expected)
    assert len(acts.steps) == expected.shape[1] - 7
    one = ShardedModel(copy.deepcopy(unsplit), stages=["cpu"])
    seeded = batch | options | {"row_seeds": torch.tensor([5, 6, 7])}
    assert torch.equal(sharded.generate(**seeded), one.generate(**seeded))
    stop = [lambda ids, _: torch.tensor([ids.shape[1] > 9 + rank] * len(ids))]
    assert sharded.generate(**batch, max_new_tokens=6, min_new_tokens=6, stopping_criteria=stop).shape[1] == 10
    with pytest.raises((ZeroDivisionError, RankError), match="division"):
        sharded.generate(
            **batch, **options, logits_processor=[lambda ids, scores: scores + 0 / (rank or ids.shape[1] - 8)]
        )
    torch.manual_seed(0)
    assert torch.equal(sharded.generate(**batch, **options), expected)


def experiments(folder, shape):
    """A tensor that a function uses gets its gradient on one rank only."""
    sharded, unsplit = load(folder, shape, trainable=False)
    for seed in range(6):
        found = random_experiment(seed, sharded.block_names)
        for name in found.leaves.keys() - {"prompts"} if len(shape) > 1 else ():  # Replicas would ask for `replicate`.
            found.leaves.pop(name).requires_grad_(False)
        logits, losses, values, grads = alone(unsplit, found)
        expected = take_gradients(unsplit, **found.leaves)
        batch = found.batch | ({} if found.context is None else {"prefix": sharded.prefill(found.context)})
        with ExitStack() as stack:
            acts = opened(sharded, found, stack)
            assert_close(
                (sharded.forward_backward if found.leaves or acts is not None else sharded.score)(**batch).token_losses,
                losses,
            )
            for name in acts or ():
                assert_close(acts[name], values)
                assert_close(acts.grads[name], grads)
            assert_close(
                sharded.score(**batch, loss_fn=lambda out, _: out.logits[..., 5].sum(1)).row_losses,
                logits[..., 5].sum(1),
            )
        for name, leaf in found.leaves.items():
            total = torch.zeros_like(leaf) if leaf.grad is None else leaf.grad
            if name != "prompts":
                torch.distributed.all_reduce(total)
            assert_close(total, expected.get(name, torch.zeros_like(leaf)))
    context, batch = torch.arange(5, 25), left_padded((4, 4))
    prefix, options = sharded.prefill(context), {"max_new_tokens": 4, "pad_token_id": 1}
    expected = unsplit.generate(torch.cat([context.expand(2, -1), batch["input_ids"]], 1), **options)
    assert torch.equal(sharded.generate(**batch, prefix=prefix, **options), expected[:, 20:])
    with pytest.raises(ValueError, match="make it in one process"):
        prefix.save_pretrained(folder)
    with pytest.raises(ValueError, match="cannot be trained across ranks"):
        sharded.forward_backward(**make_batch(), prefix=prefix.requires_grad_())
    last_only = sharded.intervene(sharded.block_names[0], lambda x, _: x + x[:, -1:], by_row=False)
    with last_only, pytest.raises((ValueError, RankError), match="not known to treat each token alone"):
        sharded.score(**make_batch())


def greedy_past_a_switch_of_the_rotary_table(folder, shape):
    sharded, unsplit = load(folder, shape, trainable=False)
    assert_rows_generate_alone(sharded, unsplit, left_padded((14, 14)))
    assert_rows_generate_alone(sharded, unsplit, left_padded((9,)), [4])
    assert_rows_generate_alone(sharded, unsplit, left_padded((6, 30)))


def lora(folder, shape, saved):
    from peft import LoraConfig, PeftModel, get_peft_model

    config, batch = LoraConfig(target_modules=["q_proj"], init_lora_weights=False), make_batch()
    torch.manual_seed(dist.get_rank())  # Replicas start from different adapters.
    sharded, unsplit = load(folder, shape, trainable=False, peft_config=config)
    sharded.forward_backward(**batch)
    torch.optim.SGD(sharded.parameters(), lr=1).step()
    sharded.save_pretrained(saved, safe_serialization=True)
    expected = rows_alone(PeftModel.from_pretrained(unsplit, saved), **batch)
    assert_close(sharded.score(**batch).token_losses, expected.token_losses)
    with pytest.raises(ValueError, match="peft_config="):
        get_peft_model(load(folder, shape)[0], config).forward_backward(**batch)


def what_cannot_work(folder, shape):
    sharded, _ = reused(folder, shape)
    batch = make_batch()
    with pytest.raises(RuntimeError, match="use `forward_backward` or `score`"):
        sharded(**batch)
    with pytest.raises(RuntimeError, match=r"no direct path.*output_hidden_states"):
        sharded.score(**batch, output_hidden_states=True)
    with pytest.raises(ValueError, match="which `position_ids` needs"):
        sharded.generate(batch["input_ids"], position_ids=batch["input_ids"].sort().values)
    with pytest.raises(ValueError, match="give that many `stages`"):
        load(folder, shape, stages=["cpu"] * 3)


def one_rank_goes_wrong(folder, shape, culprit):
    """Every rank's error for each fault. No gradient has changed after one, and the next call is right."""
    sharded, unsplit = reused(folder, shape)
    is_culprit, batch, errors = dist.get_rank() == culprit, make_batch(), {}

    def attempt(fault, **changes):
        with pytest.raises(Exception) as caught:
            sharded.forward_backward(**batch | (changes if is_culprit else {}), micro_batch_size=1)
        errors[fault] = (caught.type is RankError, str(caught.value))
        assert not take_gradients(sharded)

    def fail(*_):
        calls.append(None)
        if is_culprit and len(calls) == 2:
            raise ZeroDivisionError("on purpose")

    stage, calls = sharded.stages[culprit % shape[-1]], []
    with stage.register_forward_hook(fail):
        attempt("forward")
    calls = []
    with stage.register_forward_hook(lambda _, args, output: output.register_hook(fail) and None):
        attempt("backward")
    attempt("bad input", input_ids=batch["input_ids"] + 1000)
    attempt("other batch", labels=batch["labels"].flip(0))
    assert_matches(sharded, unsplit, batch)
    return errors


def no_room_to_receive(folder, shape, culprit):
    """Every rank's error when one cannot allocate its first, second, ... incoming tensor, until there are no more."""
    sharded, unsplit = reused(folder, shape)
    batch, errors, empty = make_batch((5, 3)), [], torch.empty

    def scarce(*args, **kwargs):
        if sys._getframe(1).f_globals["__name__"] == link.__name__ and kwargs["dtype"] == torch.float32:
            receives.append(None)
            if dist.get_rank() == culprit and len(receives) == len(errors) + 1:
                raise torch.OutOfMemoryError("no room")
        return empty(*args, **kwargs)

    with layouts.forced(layouts.single_rows, lend=True):
        while True:
            receives = []
            try:
                with mock.patch("torch.empty", scarce):
                    sharded.forward_backward(**batch)
                break
            except (torch.OutOfMemoryError, RankError) as error:
                errors.append((type(error).__name__, str(error)))
                assert not take_gradients(sharded)
        sharded.zero_grad()
        assert_matches(sharded, unsplit, batch)
    return errors


def group_timeouts(shape):
    """In seconds, of each group that the library makes and this rank is in."""
    mesh, before = mesh_of(shape), set(dist.distributed_c10d._world.pg_map)
    Communicator.of(mesh)
    groups = set(dist.distributed_c10d._world.pg_map) - before
    return [group._get_backend(torch.device("cpu")).options._timeout.total_seconds() for group in groups]


def one_rank_is_killed(folder, shape, victim):
    sharded, _ = load(folder, shape)
    if dist.get_rank() == victim:
        sharded.stages[victim % shape[-1]].register_forward_hook(lambda *_: os.kill(os.getpid(), signal.SIGKILL))
    with layouts.forced(layouts.single_rows, lend=True), pytest.raises(RankError) as caught:
        sharded.forward_backward(**make_batch())  # The first rank then also waits for the last.
    return str(caught.value)


def tune(folder, shape, out, resume=False, killed_at=None):
    def on_step(step):
        if step.number == killed_at and dist.get_rank() == 1:
            os.kill(os.getpid(), signal.SIGKILL)

    model = ShardedModel.from_pretrained(folder, mesh=mesh_of(shape))
    settings = {"steps": 8, "batch_size": 3, "prompt_length": 2, "checkpoint_every": 2, "out": out, "resume": resume}
    with pytest.raises(dist.DistError, match="is gone") if killed_at else nullcontext():
        result = tune_prompt(model, AutoTokenizer.from_pretrained(folder), PAIRS, on_step=on_step, **settings)
        return result.prompt.weight.tolist()
    return "stopped"


def search(folder, shape):
    model = ShardedModel.from_pretrained(folder, **{"mesh": mesh_of(shape)} if shape else {"stages": ["cpu"]})
    result = search_prompt(model, AutoTokenizer.from_pretrained(folder), PAIRS, prompt_length=4, steps=2, candidates=3)
    return result.ids, [*result.losses, result.set_aside.loss]
