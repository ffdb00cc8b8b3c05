"""What each rank runs for models with recurrent state, carried values, or weights that are packed or wait on disk."""

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification

from shardpipe import ShardedModel, make_plan
from tests.classifiers import pairs, pairwise, scores_alone
from tests.oracle import assert_close, assert_same_gradients, make_batch, make_prompt, staying_in_fp64, take_gradients
from tests.quantizing import config_of
from tests.ranks.scenarios import assert_matches, mesh_of


def in_fp64(folder, shape):
    options = {"dtype": torch.float64, "experts_implementation": "eager"}
    with staying_in_fp64():
        sharded = ShardedModel.from_pretrained(folder, mesh=mesh_of(shape), trainable=True, **options)
        unsplit = AutoModelForCausalLM.from_pretrained(folder, **options)
        batch = make_batch((9, 9, 5))
        assert_matches(sharded, unsplit, {**batch, "prompt_embeds": make_prompt(unsplit)}, micro_batch_size=1)
        ids, greedy = batch["input_ids"][:1], {"max_new_tokens": 4, "do_sample": False}
        assert torch.equal(sharded.generate(ids, **greedy), unsplit.generate(ids, **greedy))


def offloaded(folder, shape, is_quantized, out):
    import peft

    options = {"quantization_config": config_of("nested")} if is_quantized else {}
    unsplit = AutoModelForCausalLM.from_pretrained(folder, device_map="cpu", **options).requires_grad_(False)
    step = {"batch_size": 3, "seq_len": 7}
    peak = make_plan(folder, stages=["cpu"] * 2, recompute=True, **step, **options).stages[0]
    options |= {"offload": "disk", "step": step, "max_memory": peak.peak_bytes - peak.weight_bytes // 8}
    config = peft.LoraConfig(r=2, target_modules=["q_proj"], init_lora_weights=False)
    sharded = ShardedModel.from_pretrained(folder, mesh=mesh_of(shape), peft_config=config, **options)
    assert [tuple(stage.blocks) for stage in sharded.plan.stages] == [(0, 2, 4, 6), (1, 3, 5, 7)]
    batch = make_batch((7, 3, 5))
    sharded.score(**batch)  # Replicas now have one adapter.
    sharded.save_pretrained(out)
    unsplit = peft.PeftModel.from_pretrained(unsplit, out, is_trainable=True).train()  # bitsandbytes' plain kernel.
    assert_matches(sharded, unsplit, batch, micro_batch_size=1)
    ids, greedy = batch["input_ids"][:1], {"max_new_tokens": 3, "do_sample": False}
    assert torch.equal(sharded.generate(ids, **greedy), unsplit.generate(input_ids=ids, **greedy))


def interleaved(folder, shape):
    unsplit = AutoModelForCausalLM.from_pretrained(folder)
    plan = make_plan(folder, stages=["cpu"] * shape[-1], virtual_stages=2, trainable=True, seq_len=16)
    sharded = ShardedModel.from_pretrained(folder, mesh=mesh_of(shape), stages=plan, trainable=True)
    assert [stage.blocks for stage in sharded.plan.stages] == [stage.blocks for stage in plan.stages]
    assert sharded.plan.virtual_stages == 2
    batch = make_batch((7, 3, 5, 6, 7, 2)) | {"prompt_embeds": make_prompt(unsplit)}
    assert_matches(sharded, unsplit, batch, micro_batch_size=1)
    ids, greedy = batch["input_ids"][:1], {"max_new_tokens": 3, "do_sample": False}
    assert torch.equal(sharded.generate(ids, **greedy), unsplit.generate(ids, **greedy))


def reward_model(folder, shape, out):
    import peft

    options = {"num_labels": 1, "pad_token_id": 1, "mesh": mesh_of(shape)}
    batch, groups = pairs("left")
    torch.manual_seed(torch.distributed.get_rank())
    with pytest.warns(UserWarning, match="the head is new"):
        frozen = ShardedModel.from_pretrained(folder, auto_class=AutoModelForSequenceClassification, **options)
    frozen.save_pretrained(out / "base")
    unsplit = AutoModelForSequenceClassification.from_pretrained(out / "base")
    rewards = frozen.score(**batch, loss_fn=lambda out, _: out.logits[:, 0]).row_losses
    assert_close(rewards, scores_alone(unsplit, **batch)[:, 0])

    config = peft.LoraConfig(task_type="SEQ_CLS", r=2, target_modules=["q_proj"], init_lora_weights=False)
    sharded = ShardedModel.from_pretrained(out / "base", peft_config=config, mesh=options["mesh"])
    result = sharded.forward_backward(**batch, loss_fn=pairwise, groups=groups)
    sharded.save_pretrained(out / "adapter")
    unsplit = peft.PeftModel.from_pretrained(unsplit, out / "adapter", is_trainable=True).eval()
    expected = -torch.nn.functional.logsigmoid(-scores_alone(unsplit, **batch).view(-1, 2).diff()).mean()
    expected.backward()
    assert_close(result.loss, expected)
    own = {name for name, weight in sharded.named_parameters() if not weight.is_meta}
    assert_same_gradients(take_gradients(sharded), {k: x for k, x in take_gradients(unsplit).items() if k in own})
