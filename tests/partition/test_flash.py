from types import SimpleNamespace

import pytest
import torch
from transformers import modeling_flash_attention_utils as utils

from shardpipe import ShardedModel
from shardpipe.engine.ranks.assembly import RankAssembly
from shardpipe.engine.runtime.prefetcher import Prefetchers
from shardpipe.partition.model.anatomy import find_anatomy
from shardpipe.partition.model.placement import Placement
from tests.flash import pretend_flash
from tests.tiny_models import tiny_model


def flash_model(monkeypatch, model_type="llama", **overrides):
    pretend_flash(monkeypatch)
    model = tiny_model(model_type, **overrides).bfloat16()
    model.config._attn_implementation = "flash_attention_2"
    return model


def test_a_rank_probes_flash_attention_in_half_precision(monkeypatch):
    model, communicator = flash_model(monkeypatch), SimpleNamespace(device=torch.device("cpu"), stage=0, stages=2)
    placement = Placement((communicator.device,) * 2, (range(2), range(2, 4)))
    probes = RankAssembly(
        model, find_anatomy(model), placement, Prefetchers(placement, [0]), lambda: False, communicator
    ).probes
    assert (probes.stage_objection, probes.sharing_objection) == (None, None)


@pytest.mark.parametrize(("model_type", "overrides"), [("llama", {}), ("mistral", {"sliding_window": 5})])
def test_no_layer_reads_the_positions_of_a_single_row(monkeypatch, model_type, overrides):
    unsplit = flash_model(monkeypatch, model_type, **overrides)
    model = ShardedModel(flash_model(monkeypatch, model_type, **overrides), stages=["cpu", "cpu"], micro_batch_size=1)
    ids, prompt = torch.arange(3, 21).view(2, 9), unsplit.get_input_embeddings().weight[30:34].detach()
    embeds = torch.cat([prompt.expand(2, -1, -1), unsplit.get_input_embeddings()(ids)], 1)
    expected = torch.cat([unsplit(inputs_embeds=row[None]).logits[:, 4:] for row in embeds])
    model(ids, prompt_embeds=prompt)  # Late probes run now.
    reads, is_packed = [], utils._is_packed_sequence

    class Answer:
        """The host waits only once it asks whether the answer is true."""

        def __init__(self, *args, **kwargs):
            self.value = is_packed(*args, **kwargs)

        def __bool__(self):
            reads.extend([self.value] * isinstance(self.value, torch.Tensor))
            return bool(self.value)

    monkeypatch.setattr(utils, "_is_packed_sequence", Answer)
    torch.testing.assert_close(model(ids, prompt_embeds=prompt).logits[:, -9:], expected)
    assert not reads
    unsplit(ids[:1])
    assert len(reads) == 4
