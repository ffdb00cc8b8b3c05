"""Stages, inputs and results may each be anywhere, and a device that is not named is left alone."""

import pytest
import torch

from shardpipe import DirectPathWarning, ShardedModel
from tests import virtual
from tests.cases import each_value
from tests.oracle import (
    assert_close,
    assert_exact,
    assert_same_gradients,
    cut,
    make_batch,
    make_prompt,
    rows_alone,
    sharded_pair,
    take_gradients,
    with_embeds,
)
from tests.tiny_models import tiny_model


@each_value(order=[(3, 0, 1, 2), (1, 0, 1, 0), (2, 2, 3, 3), (None, 1, None, 0)], recompute=[False, True])
def test_any_order_of_devices(devices, order, recompute):
    names = ["cpu" if i is None else devices[i] for i in order]
    model, unsplit = sharded_pair("gpt2", cut(names, 1, 2, 3), recompute=recompute)
    assert [str(next(block.parameters()).device) for block in model.transformer.h] == names
    assert_exact(model, unsplit, {**make_batch(side="left"), "prompt_embeds": make_prompt(unsplit)}, micro_batch_size=2)


@pytest.mark.parametrize("is_direct", [False, True], ids=["pipelined", "direct"])
def test_each_input_may_come_from_anywhere(devices, is_direct):
    places = [devices[2], "cpu", devices[0], devices[3]]  # The last has no stage.
    model, unsplit = sharded_pair("llama", places[:3])
    with pytest.warns(DirectPathWarning):  # It is given once.
        model.score(**make_batch((2,)), output_hidden_states=True)
    batch = {**make_batch((6, 3, 5), side="left"), "prompt_embeds": make_prompt(unsplit)}
    for source in (batch, with_embeds(unsplit, batch)):
        leaves = {name: x for name, x in source.items() if x.requires_grad}
        expected = rows_alone(unsplit, **source).row_losses.sum() / 50
        expected.backward()
        gradients = take_gradients(unsplit, **leaves)
        source = source | {"num_items_in_batch": torch.tensor(50), "row_seeds": torch.arange(3)}
        for turn in range(4):
            given = {name: x.detach().to(places[(turn + i) % 4]) for i, (name, x) in enumerate(source.items())}
            own = {name: given[name].requires_grad_() for name in leaves}
            result = model.forward_backward(**given, output_hidden_states=is_direct)
            assert_close(result.loss, expected)
            assert all(x.grad.device == x.device for x in own.values())
            assert_same_gradients(take_gradients(model, **own), gradients)
            model(**given, use_cache=is_direct).loss.backward()
            assert_same_gradients(take_gradients(model, **own), gradients)


def test_results_come_back_where_they_are_wanted(devices):
    model, _ = sharded_pair("gpt2", [devices[2], devices[1]])
    cases = [("cpu", None, devices[2]), (devices[3], None, devices[3]), (devices[3], "cpu", "cpu")]
    for given, chosen, expected in [*cases, ("cpu", devices[1], devices[1])]:
        model.output_device = chosen
        batch = {name: x.to(given) for name, x in make_batch((4, 3)).items()}
        results = [*model(**batch).values(), model.generate(batch["input_ids"][:1], max_new_tokens=1)]
        for output in (model.forward_backward(**batch), model.score(**batch)):
            results += vars(output).values()
        assert {str(x.device) for x in results} == {expected}


@pytest.mark.virtual
@pytest.mark.parametrize("current", [0, 1])
def test_an_unnamed_device_sees_nothing_and_the_current_one_stays(current):
    module, batch = tiny_model("gpt2").train(), make_batch((5, 3))
    prompt = make_prompt(module)
    with torch.accelerator.device_index(current), virtual.record() as log:
        model = ShardedModel(module, stages=["vgpu:2", "vgpu:3"], recompute=True)
        seen = set()
        for stage in model.stages:
            stage.register_forward_hook(lambda *_: seen.add(torch.accelerator.current_device_index()))
        with model.profile() as profile:
            model.forward_backward(**batch, prompt_embeds=prompt)
        model(**batch).loss.backward()
        model.clip_grad_norm_(1.0)
        model.eval().generate(batch["input_ids"][:1], max_new_tokens=2)
        assert len(profile.busy) == len(model.memory_stats()) == 2
        assert torch.accelerator.current_device_index() == current
    assert log.devices == {"cpu", "vgpu:2", "vgpu:3"} and seen == {2, 3}


def test_rounded_widths_stay_inside_a_table_that_the_forward_builds(devices):
    sharded, unsplit = sharded_pair("mpt", devices[:2])
    assert_exact(sharded, unsplit, {**make_batch((93, 90), labelled=1), "prompt_embeds": make_prompt(unsplit)})
