import peft
import pytest
import torch
from transformers import AutoModelForCausalLM, Trainer, TrainingArguments

from shardpipe import ShardedModel
from tests.adapted import CONFIGS, tied_llama, with_noise
from tests.oracle import assert_close, make_batch


@pytest.fixture
def arguments(on_devices, tmp_path):
    def make(name, gpus, **settings):
        args = on_devices(TrainingArguments)(
            output_dir=tmp_path / name,
            max_steps=5,
            per_device_train_batch_size=3,
            gradient_accumulation_steps=2,
            learning_rate=0.1,
            optim="sgd",  # Adam would hide a gradient of the wrong scale.
            logging_steps=1,
            save_steps=3,
            disable_tqdm=True,
            dataloader_pin_memory=False,
            **settings,
        )
        args._n_gpu = gpus
        return args

    return make


def examples():
    batch = make_batch((9, 3, 12, 7, 6, 4) * 3)
    batch["labels"][batch["attention_mask"] == 0] = -100
    return [{name: x[row] for name, x in batch.items()} | {"unused": 0} for row in range(18)]


def trained(model, args, checkpoint=None):
    """The trainer, and each step's loss and gradient norm."""
    trainer = Trainer(model, args, train_dataset=examples(), eval_dataset=examples()[:5])
    trainer.train(resume_from_checkpoint=checkpoint)
    steps = [[entry["loss"], entry["grad_norm"]] for entry in trainer.state.log_history if "loss" in entry]
    assert len(steps) == 5
    return trainer, torch.tensor(steps)


@pytest.mark.parametrize(
    ("kind", "smoothing"), [("full", 0.0), ("full", 0.1), ("adapter first", 0.1), ("sharded first", 0.0)]
)
def test_five_steps_saving_and_resuming(arguments, stages, tmp_path, kind, smoothing):
    def adapted(model):
        return model if kind == "full" else with_noise(peft.get_peft_model(model, CONFIGS["lora"]()))

    def sharded():
        if kind == "sharded first":
            return adapted(ShardedModel(tied_llama(), stages=stages, micro_batch_size=2))
        return ShardedModel(adapted(tied_llama()), stages=stages, micro_batch_size=2)

    settings = {"label_smoothing_factor": smoothing, "gradient_checkpointing": True}
    unsplit, expected = trained(adapted(tied_llama()), arguments("unsplit", 1, **settings))
    model = sharded()
    trainer, steps = trained(model, arguments("sharded", 4, **settings))
    torch.testing.assert_close(steps, expected, rtol=1e-4, atol=0)
    assert trainer.model_wrapped is model
    assert model.recompute
    assert [model.device_of(name) for name in model.block_names] == [torch.device(device) for device, _ in stages]
    assert trainer.evaluate()["eval_loss"] == pytest.approx(unsplit.evaluate()["eval_loss"], rel=1e-4)

    _, steps = trained(sharded(), arguments("resumed", 4, **settings), str(tmp_path / "sharded" / "checkpoint-3"))
    torch.testing.assert_close(steps, expected, rtol=1e-4, atol=0)
    last, ids = tmp_path / "resumed" / "checkpoint-5", make_batch()["input_ids"]
    saved = (
        AutoModelForCausalLM.from_pretrained(last)
        if kind == "full"
        else peft.PeftModel.from_pretrained(tied_llama(), last)
    )
    assert_close(saved(ids).logits, unsplit.model.cpu().eval()(ids).logits)


@pytest.mark.parametrize("indices", [(0, 0), (0, None), (None, None), (1, 1)], ids=str)
def test_it_is_never_wrapped_in_data_parallel(arguments, devices, indices):
    """Also when the stages are on one device, which is all that `Trainer` looks at."""
    model = ShardedModel(tied_llama(), stages=["cpu" if i is None else devices[i] for i in indices])
    trainer = Trainer(model, arguments("out", 4), train_dataset=examples())
    assert trainer.args.n_gpu == 1
    assert trainer._wrap_model(model) is model
