"""Blocks that wait in their checkpoint's files, on CPU stages."""

import copy
import os
import warnings
from unittest import mock

import peft
import pytest
import torch
from transformers import AutoModelForCausalLM

from shardpipe import ShardedModel
from shardpipe.engine.runtime import uploads
from shardpipe.partition.weights.mapped import MappedFile, file_of
from tests.forests import layout_of
from tests.meddling import ctrl_c
from tests.offloaded import deep_model, from_disk, weight_bytes
from tests.oracle import assert_close, assert_exact, make_batch, make_prompt, rows_alone, staying_in_fp64
from tests.tiny_models import tiny_model

pytestmark = pytest.mark.filterwarnings("error:.*(temporary files|offloaded blocks visit|a row of .* is expected)")
STEP = {"batch_size": 4, "seq_len": 12, "prompt_length": 3}


@pytest.fixture
def models(tmp_path):
    unsplit = deep_model(num_hidden_layers=6)
    return from_disk(tmp_path, unsplit, ["cpu"], 0.6, step=STEP), unsplit


def prompted(unsplit):
    return make_batch((7, 3, 5)) | {"prompt_embeds": make_prompt(unsplit)}


def visiting_weight(model, sharded):
    return model.get_parameter(f"model.layers.{sharded.plan.stages[0].visiting[1]}.mlp.up_proj.weight")


def test_a_step_reads_each_visiting_weight_at_most_twice_from_the_checkpoint(models, tmp_path):
    (sharded, unsplit), read, stock = models, [], MappedFile.read_into
    with mock.patch.object(MappedFile, "read_into", lambda *args: read.append(len(args[1])) or stock(*args)):
        sharded.forward_backward(**prompted(unsplit), micro_batch_size=1)
    visiting = sharded.plan.stages[0].visiting_bytes
    assert visiting < sum(read) <= 2 * visiting
    assert sum(x.nbytes for x in sharded.parameters() if file_of(x) is not None) == visiting
    assert os.path.dirname(file_of(visiting_weight(sharded, sharded)).path) == str(tmp_path)
    assert_exact(sharded, unsplit, prompted(unsplit))


@pytest.mark.parametrize(
    ("model_type", "config", "stages"),
    [
        ("gpt2", {}, ["cpu"] * 2),
        ("lfm2", {"layer_types": ["conv", "full_attention"] * 4}, [("cpu", range(4)), ("cpu", range(4, 8))]),
        ("gemma4_text", {"layer_types": ["sliding_attention", "full_attention"] * 4}, ["cpu"]),
    ],
)
def test_tied_heads_state_and_carried_values(tmp_path, model_type, config, stages):
    unsplit = tiny_model(model_type, num_hidden_layers=8, **config).double().requires_grad_(False)
    sharded = from_disk(tmp_path, unsplit, stages, 0.95, step=STEP)
    with staying_in_fp64():
        assert_exact(sharded, unsplit, prompted(unsplit))


@pytest.mark.parametrize(("model_type", "dtype"), [("mixtral", torch.float32), ("llama", torch.float64)])
def test_weights_that_loading_merges_or_casts_wait_in_temporary_files(tmp_path, model_type, dtype):
    unsplit = deep_model(model_type, num_hidden_layers=6, intermediate_size=256)
    unsplit.save_pretrained(tmp_path)
    with pytest.warns(UserWarning, match="temporary files"):
        sharded = from_disk(tmp_path, unsplit.to(dtype), ["cpu"], 0.6, dtype=dtype, step=STEP)
    assert sum(x.nbytes for x in sharded.parameters() if file_of(x) is not None) > weight_bytes(unsplit) / 2
    assert_exact(sharded, unsplit, prompted(unsplit))


def test_a_write_to_a_waiting_weight_counts_and_leaves_the_file_alone(models, tmp_path):
    sharded, unsplit = models
    original = visiting_weight(unsplit, sharded).clone()
    for model in (sharded, unsplit):
        visiting_weight(model, sharded).data[3] += 1
    assert_exact(sharded, unsplit, prompted(unsplit))
    assert torch.equal(visiting_weight(AutoModelForCausalLM.from_pretrained(tmp_path), sharded), original)


def test_saving_writes_the_whole_model_but_not_over_its_own_files(models, tmp_path):
    sharded, unsplit = models
    with pytest.raises(FileExistsError, match="save elsewhere"):
        sharded.save_pretrained(tmp_path)
    sharded.save_pretrained(tmp_path / "saved")
    saved = AutoModelForCausalLM.from_pretrained(tmp_path / "saved")
    assert all(map(torch.equal, saved.parameters(), unsplit.parameters()))
    with pytest.raises(TypeError, match="load it again"):
        copy.deepcopy(sharded)


def test_a_new_adapter_trains_saves_and_loads(tmp_path):
    base = deep_model(num_hidden_layers=6)
    config = peft.LoraConfig(r=2, target_modules=["q_proj"], init_lora_weights=False)
    sharded = from_disk(tmp_path / "base", base, ["cpu"], 0.6, step=STEP, peft_config=config)
    sharded.save_pretrained(tmp_path / "adapter")
    unsplit = peft.PeftModel.from_pretrained(base, tmp_path / "adapter", is_trainable=True)
    assert_exact(sharded, unsplit, make_batch((7, 3)))
    again = ShardedModel.from_pretrained(tmp_path / "adapter", stages=sharded.plan, trainable=True)
    assert again.plan == sharded.plan
    assert_exact(again, unsplit, make_batch((7, 3)))


@pytest.mark.parametrize(
    "change", [os.remove, lambda path: os.truncate(path, 100), lambda path: os.utime(path, (1, 1))]
)
def test_a_file_that_has_changed_is_refused(models, tmp_path, change):
    sharded, unsplit = models
    path = file_of(visiting_weight(sharded, sharded)).path
    change(path)
    for call in (
        sharded.score,
        lambda input_ids, **_: sharded.model(input_ids),
        lambda **_: sharded.save_pretrained(tmp_path / "new"),
    ):
        with pytest.raises(OSError, match=f"{path} has changed or gone.*load the model again"):
            call(**prompted(unsplit))


def test_ctrl_c_during_a_load_leaves_the_model_usable(models):
    (sharded, unsplit), calls, copy_bytes = models, [], uploads.copy_bytes
    batch = prompted(unsplit)

    def interrupting(*args):
        calls.append(None)
        if len(calls) == 10:
            press()
        copy_bytes(*args)

    with ctrl_c() as press, mock.patch.object(uploads, "copy_bytes", interrupting), pytest.raises(KeyboardInterrupt):
        sharded.forward_backward(**batch)
    assert batch["prompt_embeds"].grad is None
    assert_exact(sharded, unsplit, batch)


def test_a_loss_fn_may_call_the_model_while_blocks_are_offloaded(models):
    sharded, unsplit = models
    batch, ids = prompted(unsplit), torch.tensor([[4, 5, 6]])

    def loss_fn(out, _rows):
        return out.token_losses.sum(1) * sharded(ids).logits.mean()

    with warnings.catch_warnings():
        warnings.simplefilter("error")
        losses = sharded.forward_backward(**batch, loss_fn=loss_fn).row_losses
    assert_close(losses, rows_alone(unsplit, **batch).row_losses * unsplit(ids).logits.mean())


def test_one_graph_that_will_not_fit_warns(models):
    sharded, unsplit = models
    with pytest.warns(UserWarning, match="graph of this call is expected to pass the budget.*recompute=True"):
        sharded(**make_batch((40,) * 4), prompt_embeds=make_prompt(unsplit))


def test_nothing_is_offloaded_if_all_fits(tmp_path):
    tiny_model("llama").save_pretrained(tmp_path)
    sharded = ShardedModel.from_pretrained(tmp_path, stages=["cpu"] * 2, offload="disk")
    assert sharded.plan.offload is None and not any(map(file_of, sharded.parameters()))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"offload": "disk"}, "this model is in memory"),
        ({"offload": "cpu"}, 'would free nothing: use `offload="disk"`'),
        ({"offload": True}, 'must be "cpu", "disk" or None'),
    ],
)
def test_an_offload_that_cannot_work_is_refused(options, message):
    with pytest.raises(ValueError, match=message):
        ShardedModel(tiny_model("llama"), stages=["cpu"], **options)


@pytest.mark.parametrize(("stages", "share"), [(["cpu"], 0.7), (["cpu", "cpu"], 0.95)])
def test_ten_times_the_rows_take_ten_times_the_work(tmp_path, stages, share):
    unsplit = deep_model()
    sharded, prompt = from_disk(tmp_path, unsplit, stages, share), make_prompt(unsplit, 8)
    few, many = (layout_of(sharded, **make_batch((16,) * rows), prompt_embeds=prompt) for rows in (64, 640))
    sizer = sharded._runner.sizer
    seconds = [sizer._forecast(d, x.recompute, False).outcome(d, x).seconds for (d, *_), x in sizer._layouts.items()]
    assert 1 < few.waves <= 12 and many.wave >= few.wave - 1
    assert seconds[1] <= 11 * seconds[0]  # Simulated, with the loads of every wave.
    assert len(many.micro_batches) <= 15 * len(few.micro_batches)
