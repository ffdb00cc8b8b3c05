import re
from unittest import mock

import pytest
import torch
from transformers import AutoModelForCausalLM, GPT2Config, LlamaConfig

from shardpipe import ShardedModel, make_plan
from shardpipe.partition.model.anatomy import find_anatomy
from shardpipe.partition.planning import candidates, problem
from shardpipe.partition.planning.plan import MAX_PLANNED_ROWS
from shardpipe.partition.planning.planner import plan_for
from tests.oracle import assert_exact, make_batch
from tests.tiny_models import tiny_config, tiny_model

CPUS, GPUS = ["cpu", "cpu"], ["cuda:0", "cuda:1"]
LLAMA_7B = LlamaConfig(dtype="bfloat16")


def planned(model, stages=CPUS, max_memory=None, recompute=False, micro_batch_size=None):
    options = {"max_memory": max_memory, "recompute": recompute, "micro_batch_size": micro_batch_size}
    return plan_for(find_anatomy(model), stages=stages, **options)


def counts(plan):
    return [len(stage.blocks) for stage in plan.stages]


def weight_bytes(model):
    return sum(x.nbytes for x in (*model.parameters(), *model.buffers()))


@pytest.mark.parametrize("blocks", range(1, 10))
def test_each_block_runs_once_in_order_or_the_plan_is_refused(blocks):
    model = tiny_model("gpt2", num_hidden_layers=blocks)
    for stages in range(1, 6):
        if stages > blocks:
            with pytest.raises(ValueError, match=f"{stages} stages are named but the model has {blocks} blocks"):
                planned(model, ["cpu"] * stages)
        else:
            plan = planned(model, ["cpu"] * stages)
            assert len(plan.stages) == stages
            assert all(stage.blocks for stage in plan.stages)
            assert [i for stage in plan.stages for i in stage.blocks] == list(range(blocks))


@pytest.mark.parametrize(
    ("step", "first_stage"),
    [
        ({"batch_size": 16, "seq_len": 64}, {9}),
        ({"batch_size": 1, "seq_len": 1024}, {8, 9}),
        ({"batch_size": 32, "seq_len": 28, "prompt_length": 20, "labels_per_row": 1}, {6, 7}),
    ],
)
def test_the_cut_follows_the_weight_of_the_head(step, first_stage):
    assert counts(make_plan(GPT2Config(tie_word_embeddings=False), stages=CPUS, **step))[0] in first_stage


@pytest.mark.parametrize(("can_lend", "expected"), [(False, [8, 4]), (True, [7, 5])])
def test_with_no_step_known_the_cut_suits_both_a_light_and_a_full_head(can_lend, expected):
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(GPT2Config(tie_word_embeddings=can_lend))
    assert counts(planned(model.eval().requires_grad_(False))) == expected


def test_a_cpu_beside_a_gpu_gets_only_what_the_gpu_cannot_hold():
    roomy, tight = ({"cuda:0": size, "cpu": "64GiB"} for size in ("80GiB", "10GiB"))
    step = {"seq_len": 64, "micro_batch_size": 1}  # Otherwise the GPU's room may be better spent on larger ones.
    assert counts(make_plan(LLAMA_7B, max_memory=roomy, **step)) == [31, 1]
    plan = make_plan(LLAMA_7B, max_memory=tight, **step)
    assert plan.stages[0].peak_bytes <= 10 * 2**30
    with pytest.raises(ValueError, match="does not fit"):
        cut = counts(plan)[0] + 1
        make_plan(LLAMA_7B, stages=[("cuda:0", range(cut)), ("cpu", range(cut, 32))], max_memory=tight, **step)


def test_budgets_may_differ_the_order_is_kept_and_a_device_named_twice_has_one_budget():
    budgets = {"cuda:0": "12GiB", "cuda:3": "6GiB"}
    plan = make_plan(LLAMA_7B, stages=["cuda:3", "cuda:0", "cuda:3"], max_memory=budgets, seq_len=128)
    assert [str(stage.device) for stage in plan.stages] == ["cuda:3", "cuda:0", "cuda:3"]
    assert plan.stages[0].peak_bytes + plan.stages[2].peak_bytes <= 6 * 2**30
    assert plan.stages[1].peak_bytes <= 12 * 2**30


def test_earlier_stages_hold_more():
    stages = [(f"cuda:{i}", range(8 * i, 8 * i + 8)) for i in range(4)]
    plan = make_plan(LLAMA_7B, stages=stages, max_memory="80GiB", micro_batch_size=1)
    above = [stage.peak_bytes - stage.weight_bytes for stage in plan.stages]
    assert [size / above[0] for size in above[:3]] == pytest.approx([4 / 4, 3 / 4, 2 / 4], abs=0.04)


def test_a_tied_weight_has_a_replica_only_on_another_device():
    model = tiny_model("gpt2")
    totals = [
        sum(stage.weight_bytes for stage in make_plan(model, stages=stages, max_memory="1GiB", seq_len=8).stages)
        for stages in (CPUS, GPUS)
    ]
    assert totals == [weight_bytes(model), weight_bytes(model) + model.lm_head.weight.nbytes]


def test_the_optimizers_state_is_counted_for_what_is_trained():
    model = tiny_model("llama")
    sgd, adamw = (
        make_plan(model, stages=["cpu"], trainable=["mlp"], optimizer=name, seq_len=8) for name in ("sgd", "AdamW")
    )
    trained = sum(weight.nbytes for name, weight in model.named_parameters() if ".mlp." in name)
    assert adamw.stages[0].peak_bytes - sgd.stages[0].peak_bytes == pytest.approx(2 * trained, abs=1)


def test_stages_before_the_first_trained_weight_hold_no_activations():
    options = {"stages": [("cuda:0", range(16)), ("cuda:1", range(16, 32))], "max_memory": "80GiB"}
    late, early = (
        make_plan(LLAMA_7B, trainable=[name], micro_batch_size=1, **options).stages[0]
        for name in ("layers.31.input_layernorm", "layers.0.input_layernorm")
    )
    assert late.peak_bytes - late.weight_bytes < (early.peak_bytes - early.weight_bytes) / 8


def test_a_model_its_config_and_its_folder_give_one_plan(tmp_path):
    model = tiny_model("llama")
    model.config.save_pretrained(tmp_path)
    plans = [make_plan(each, stages=CPUS, seq_len=32, dtype="bfloat16") for each in (model, model.config, tmp_path)]
    assert plans[0] == plans[1] == plans[2]
    assert plans[0].dtype == "bfloat16"


def test_a_peft_models_adapters_count_as_trained():
    peft = pytest.importorskip("peft")
    model = peft.get_peft_model(tiny_model("llama"), peft.LoraConfig(target_modules=["q_proj"]))
    sgd, adamw = (make_plan(model, stages=["cpu"], optimizer=name, seq_len=8) for name in ("sgd", "adamw"))
    trained = sum(weight.nbytes for weight in model.parameters() if weight.requires_grad)
    assert adamw.stages[0].peak_bytes - sgd.stages[0].peak_bytes == pytest.approx(2 * trained, abs=1)


def test_planning_leaves_the_model_its_hooks_and_the_generator_alone():
    model, calls = tiny_model("opt", dropout=0.25, layerdrop=0.5).train(), []
    for module in model.modules():
        module.register_forward_hook(lambda *args: calls.append(args))
    state, random_state = {name: x.clone() for name, x in model.state_dict().items()}, torch.get_rng_state()
    with torch.inference_mode():
        plans = planned(model), make_plan(model, stages=CPUS, seq_len=16, dtype=torch.bfloat16)
    assert not calls
    assert not any(plan.notes for plan in plans)
    assert torch.equal(torch.get_rng_state(), random_state)
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
    assert all(weight.requires_grad and weight.grad is None for weight in model.parameters())
    assert all(module.training for module in model.modules())


def test_blocks_that_cannot_be_traced_are_guessed_and_the_plan_says_so():
    model = tiny_model("llama")
    model.model.layers[1].mlp.act_fn = type(
        "Sparse", (torch.nn.Module,), {"forward": lambda _, x: x * len(x.nonzero())}
    )()
    plan = planned(model)
    assert "could not be traced" in str(plan)
    assert all(stage.peak_bytes > stage.weight_bytes for stage in plan.stages)


@pytest.mark.parametrize(
    ("options", "remedy", "change"),
    [
        ({"max_memory": "12GiB", "micro_batch_size": 8}, "micro_batch_size=1", {"micro_batch_size": 1}),
        ({"max_memory": "8GiB"}, "recompute=True", {"recompute": True}),
        ({"max_memory": "12GiB", "dtype": torch.float32}, "dtype=torch.bfloat16", {"dtype": torch.bfloat16}),
        ({"max_memory": "6GiB", "seq_len": 64}, "1 more device like cuda:1", {"stages": [*GPUS, "cuda:2"]}),
        (
            {"max_memory": "12GiB", "stages": [("cuda:0", range(31)), ("cuda:1", range(31, 32))]},
            "the planner's cuts",
            {"stages": GPUS},
        ),
        (
            {"max_memory": "8GiB", "dtype": torch.float32},
            "recompute=True and dtype=torch.bfloat16",
            {"dtype": torch.bfloat16, "recompute": True},
        ),
    ],
)
def test_a_refusal_names_a_setting_that_does_fit(options, remedy, change):
    options = {"stages": GPUS} | options
    with pytest.raises(ValueError, match=rf"passes the budget of cuda:\d by [\d.]+ [MG]iB.*It fits with {remedy}"):
        make_plan(LLAMA_7B, **options)
    plan = make_plan(LLAMA_7B, **options | change)
    assert all(stage.peak_bytes <= stage.budget_bytes for stage in plan.stages)


def test_the_shortfall_that_a_refusal_gives_is_enough_and_no_more():
    options = {"stages": CPUS, "seq_len": 16}
    with pytest.raises(ValueError, match="that much more in `max_memory`") as refusal:
        make_plan(tiny_config("gpt2"), max_memory=100_000, **options)
    short = float(re.search(r"cpu by ([\d.]+) MiB", str(refusal.value))[1]) * 2**20
    assert make_plan(tiny_config("gpt2"), max_memory=100_000 + short * 1.05, **options)
    with pytest.raises(ValueError, match="does not fit"):
        make_plan(tiny_config("gpt2"), max_memory=100_000 + short * 0.95, **options)


def test_a_model_with_every_flag_set_is_refused_only_if_its_weights_do_not_fit():
    model = tiny_model("llama")
    notes = [planned(model, max_memory=int(share * weight_bytes(model))).notes for share in (6, 4, 1.3)]
    assert notes[0] == ()
    assert "without an optimizer" in notes[1][0]
    assert "as frozen" in notes[2][0]
    with pytest.raises(ValueError, match="does not fit"):
        planned(model, max_memory=weight_bytes(model) - 1)


def test_a_plan_is_accepted_as_stages_with_its_settings():
    unsplit = tiny_model("gpt2")
    plan = make_plan(unsplit.config, stages=["cpu"] * 3, seq_len=16, recompute=True, micro_batch_size=2)
    model = ShardedModel(tiny_model("gpt2"), stages=plan)
    assert model.plan is plan
    assert (model.recompute, model.micro_batch_size) == (True, 2)
    assert_exact(model, unsplit, make_batch())
    assert make_plan(model, stages=["cpu"] * 3, seq_len=16, recompute=True, micro_batch_size=2) == plan


def test_a_plan_for_other_weights_keeps_its_cuts_and_one_for_another_model_is_refused():
    plan = make_plan(tiny_config("gpt2"), stages=[("cpu", range(3)), ("cpu", range(3, 4))], seq_len=16)
    again = planned(tiny_model("gpt2").bfloat16(), plan)
    assert (again.placement, again.step, again.dtype) == (plan.placement, plan.step, "bfloat16")
    assert 2 * again.stages[0].weight_bytes == plan.stages[0].weight_bytes
    for other in (tiny_model("llama"), tiny_model("gpt2", num_hidden_layers=5)):
        with pytest.raises(ValueError, match="the plan is for a GPT2LMHeadModel with 4 blocks"):
            planned(other, plan)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"batch_size": 0}, "`batch_size` is 0"),
        ({"seq_len": 1.5}, "`seq_len` is 1.5"),
        ({"prompt_length": -1}, "`prompt_length` is -1"),
        ({"micro_batch_size": 0}, "`micro_batch_size` is 0"),
        ({"optimizer": "lion"}, "`optimizer` is 'lion'"),
        ({"dtype": "int8"}, "`dtype` is 'int8'"),
        ({"max_memory": "plenty"}, "not a size of memory"),
        ({"max_memory": {"cuda:5": "1GiB"}}, "names cuda:5, where no stage runs"),
        ({"stages": ["cuda:63"]}, "cuda:63 is not on this machine.*give its memory"),
    ],
)
def test_a_bad_option_is_named(options, message):
    with pytest.raises(ValueError, match=message):
        make_plan(tiny_config("gpt2"), **{"stages": CPUS, "seq_len": 16} | options)


def test_a_plan_says_if_its_rows_are_longer_than_the_model_can_take():
    assert "only 96 positions" in str(make_plan(tiny_config("gpt2"), stages=CPUS, seq_len=90, prompt_length=20))


def test_devices_of_other_processes_need_not_be_on_this_machine():
    options = {"stages": ["cuda:62", "cuda:63"], "max_memory": "1GiB", "recompute": False, "micro_batch_size": None}
    anatomy = find_anatomy(tiny_model("gpt2"))
    assert plan_for(anatomy, is_local=False, **options).blocks == 4
    with pytest.raises(ValueError, match="cuda:62 is not on this machine"):
        plan_for(anatomy, **options)


def test_a_misspelt_option_raises():
    with pytest.raises(TypeError, match="no option seq_length"):
        make_plan(tiny_config("gpt2"), seq_length=8)


@pytest.mark.parametrize("options", [{}, {"prefix_len": 256, "group_size": 6}, {"micro_batch_size": 4}])
def test_a_plan_at_the_limit_of_rows_lays_out_only_some(options):
    def arrange(demand, *args, stock=candidates.arrange, **kwargs):
        assert len(demand.tree) < 1100
        return stock(demand, *args, **kwargs)

    options = {"stages": GPUS, "max_memory": "80GiB", "prompt_length": 5} | options
    with mock.patch.object(candidates, "arrange", arrange):
        plan = make_plan(tiny_config("llama"), batch_size=MAX_PLANNED_ROWS, **options)
    assert plan.step.batch_size == MAX_PLANNED_ROWS and plan.micro_batches > 10_000


@pytest.mark.parametrize("prompt_length", [0, 5])
def test_a_plan_from_some_rows_has_the_figures_of_all(monkeypatch, prompt_length):
    options = {"stages": GPUS, "max_memory": "80GiB", "batch_size": 3000, "prompt_length": prompt_length}
    from_some = make_plan(GPT2Config(n_layer=4), **options)
    monkeypatch.setattr(problem, "_LEAST_LAID_OUT_ROWS", 3000)
    from_all = make_plan(GPT2Config(n_layer=4), **options)
    assert from_some.micro_batches == pytest.approx(from_all.micro_batches, rel=0.02)
    for some, every in zip(from_some.stages, from_all.stages, strict=True):
        assert some.blocks == every.blocks and some.peak_bytes == pytest.approx(every.peak_bytes, rel=0.02)


def test_planning_draws_no_advice_to_pass_a_mask():
    """transformers gives it once in a process, when ids without a mask start or end with padding."""
    model = tiny_model("gpt2", pad_token_id=17)
    with mock.patch("transformers.modeling_utils.logger") as logger:
        assert counts(planned(model)) == [2, 2]
    logger.warning_once.assert_not_called()
