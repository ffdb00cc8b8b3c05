"""Packed rows, whose `position_ids` start again with each document."""

import warnings
from functools import partial

import pytest
import torch
from torch.nn import functional
from transformers import DataCollatorWithFlattening

from shardpipe import DirectPathWarning, FastPaths, SlowPathWarning
from tests.generating import scaled_rope
from tests.oracle import Expected, assert_close, assert_exact, assert_same_gradients, sharded_pair, take_gradients
from tests.tiny_models import HIDDEN, VOCAB, skip_if_absent

LENGTHS = ((7, 5, 9), (12, 1, 4))  # Of each row's documents.
HYBRIDS = ["qwen3_5_text", "lfm2", "bamba", "recurrent_gemma"]


@pytest.fixture
def slow_paths(fallback_is_an_error):
    warnings.simplefilter("ignore", SlowPathWarning)


def packed(lengths=LENGTHS, pads=(0, 0), common=0):
    """Each document starts with `common` equal tokens. Every token has a label, a document's first too."""
    width = max(map(sum, lengths))
    positions = torch.stack(
        [functional.pad(torch.cat([*map(torch.arange, row)]), (0, width - sum(row))) for row in lengths]
    )
    mask = (torch.arange(width) < torch.tensor([*map(sum, lengths)])[:, None]).long()
    ids = torch.randint(3, VOCAB, mask.shape, generator=torch.Generator().manual_seed(0))
    ids = torch.where(positions < common, positions + 3, ids)
    batch = {"input_ids": ids, "attention_mask": mask, "position_ids": positions, "labels": ids}
    return {name: functional.pad(x, pads) for name, x in batch.items()}


def by_document(function, lengths, batch):
    """`function(ids)` of each document alone, in the batch's shape."""
    rows = []
    for row, ids, mask in zip(lengths, batch["input_ids"], batch["attention_mask"], strict=True):
        values = torch.cat([function(each[None])[0] for each in ids[mask == 1].split(row)])
        rows.append(values.new_zeros(len(ids), values.shape[1]).index_put((mask == 1,), values))
    return torch.stack(rows)


def documents_alone(model, batch, lengths=LENGTHS):
    """As in the unsplit model, a label on a document's first token is predicted by the token before it."""
    logits = by_document(lambda ids: model(ids, use_cache=False).logits, lengths, batch)
    is_labelled = (batch["attention_mask"][:, 1:] & batch["attention_mask"][:, :-1]) == 1
    losses = functional.cross_entropy(logits[:, :-1].mT, batch["labels"][:, 1:], reduction="none") * is_labelled
    return Expected(logits, functional.pad(losses, (1, 0)), is_labelled.sum(1))


@pytest.mark.parametrize(
    ("model_type", "pads"),
    [
        ("llama", (0, 0)),
        ("gpt2", (2, 0)),
        ("mistral", (0, 2)),
        ("bloom", (0, 0)),
        *((each, (1, 1)) for each in HYBRIDS),
    ],
)
def test_each_document_is_a_pipelined_row(model_type, pads):
    skip_if_absent(model_type)
    (sharded, unsplit), batch = sharded_pair(model_type), packed(pads=pads)
    with sharded.profile() as profile:
        assert_exact(sharded, unsplit, batch, expected=documents_alone(unsplit, batch))
    assert profile.tokens_given == 3 * sum(map(sum, LENGTHS))


def test_the_loss_is_that_of_the_unsplit_model_on_the_packed_row():
    (sharded, unsplit), batch = sharded_pair("llama"), packed(LENGTHS[:1])
    del batch["attention_mask"]
    assert_close(sharded.score(**batch).loss, unsplit(**batch, use_cache=False).loss)


def test_documents_share_their_starts():
    lengths = ((24, 23, 25), (22, 24))
    (sharded, unsplit), batch = sharded_pair("llama"), packed(lengths, common=20)
    with sharded.profile() as profile:
        assert_exact(sharded, unsplit, batch, expected=documents_alone(unsplit, batch, lengths))
    assert profile.tokens_computed < 0.4 * profile.tokens_given


def test_a_flattening_collators_keywords_are_understood():
    (sharded, unsplit), rows = sharded_pair("lfm2"), packed(LENGTHS[:1])["input_ids"][0].split(LENGTHS[0])
    collator = DataCollatorWithFlattening(return_flash_attn_kwargs=True, return_seq_idx=True)
    batch = collator([{"input_ids": row.tolist()} for row in rows])
    total = sum(unsplit(row[None], labels=row[None]).loss * (len(row) - 1) for row in rows)
    assert_close(sharded.score(**batch).row_losses[0], total)
    with pytest.warns(DirectPathWarning), pytest.raises(ValueError, match="each document a row"):
        sharded.score(**batch | {"seq_idx": torch.zeros_like(batch["seq_idx"])})


@pytest.mark.parametrize("is_direct", [False, True])
@pytest.mark.parametrize("model_type", ["llama", "lfm2"])
def test_functions_and_captures_get_the_callers_whole_rows(model_type, is_direct):
    (sharded, unsplit), batch, seen = sharded_pair(model_type), packed(), []
    expected = documents_alone(unsplit, batch)
    (expected.logits[:, [2, 8, 8]].square().mean((1, 2)) + expected.row_losses).mean().backward()

    def loss_fn(out, rows):
        seen.extend(rows.tolist())
        return out.logits.square().mean((1, 2)) + out.token_losses.sum(1)

    if is_direct:
        sharded.model.register_forward_hook(lambda *_: None)
        warnings.simplefilter("ignore", SlowPathWarning)
    with sharded.capture("lm_head", "layers.1", grad=True) as kept:
        sharded.forward_backward(**batch, loss_fn=loss_fn, logits_to_keep=torch.tensor([2, 8, 8]), micro_batch_size=1)
    assert sorted(seen) == [0, 1]
    assert_close(kept["lm_head"], expected.logits)
    assert list(kept.grads) == list(kept)
    assert_same_gradients(take_gradients(sharded), take_gradients(unsplit))


def test_the_backbone_gives_hidden_states_in_the_callers_shape():
    (sharded, unsplit), batch = sharded_pair("lfm2"), packed(pads=(1, 0))
    expected = by_document(lambda ids: unsplit.model(ids, output_hidden_states=True).hidden_states[2], LENGTHS, batch)
    assert_close(sharded.model(**batch, output_hidden_states=True).hidden_states[2], expected)


def test_dropout_draws_the_masks_of_the_packed_row():
    batch, (sharded, _) = packed(LENGTHS[:1]) | {"row_seeds": torch.tensor([5])}, sharded_pair("gpt2")
    losses = [sharded.train().score(**batch).token_losses]
    sharded.fast_paths = FastPaths(pack=False)
    losses.append(sharded.score(**batch).token_losses)
    with sharded.transformer.register_forward_hook(lambda *_: None), pytest.warns(DirectPathWarning):
        direct = sharded.score(**batch).token_losses
    for each in losses:
        assert_close(each, direct)
    assert not torch.allclose(direct, sharded.eval().score(**batch).token_losses)


def test_an_intervention_gets_the_packed_row_whole():
    (sharded, unsplit), batch, shapes = sharded_pair("llama"), packed(), []
    unsplit.model.layers[1].register_forward_hook(lambda _module, _args, x: 2 * x)
    with (
        sharded.intervene("layers.1", lambda x, rows: shapes.append(x.shape) or 2 * x),
        pytest.warns(DirectPathWarning, match="packed rows whole"),
    ):
        assert_close(sharded(**batch).logits, documents_alone(unsplit, batch).logits)
    assert shapes == [(*batch["input_ids"].shape, HIDDEN)]


@pytest.mark.usefixtures("slow_paths")
def test_a_mask_of_your_own_separates_documents_only_in_attention():
    batch = packed(((7, 5),))
    ids, positions = batch["input_ids"], batch["position_ids"]
    mask = torch.block_diag(torch.ones(7, 7), torch.ones(5, 5)).tril().bool()[None, None]
    sharded, unsplit = sharded_pair("opt")
    assert_close(sharded(ids, mask, position_ids=positions).logits[:, 7:], unsplit(ids[:, 7:]).logits)
    with pytest.raises(ValueError, match="each document a row"):
        sharded_pair("lfm2")[0](ids, mask, position_ids=positions)


@pytest.mark.usefixtures("slow_paths")
def test_calls_that_would_let_documents_see_each_other_are_refused():
    sharded, batch = sharded_pair("lfm2")[0], packed(LENGTHS[:1])
    call = partial(sharded, batch["input_ids"], position_ids=batch["position_ids"])
    with pytest.raises(ValueError, match="each document a row"):
        call(use_cache=True)
    with pytest.raises(ValueError, match="each document a row"):
        sharded.generate(*call.args, **call.keywords, max_new_tokens=1)
    with sharded.intervene("layers.1", lambda x, rows: x), pytest.raises(ValueError, match="each document a row"):
        call()


@pytest.mark.usefixtures("slow_paths")
@pytest.mark.parametrize("is_direct", [False, True])
def test_models_that_count_a_rows_length_count_each_documents(is_direct):
    lengths = ((20, 5),)
    for model_type, config in (("llama4_text", {"floor_scale": 12}), scaled_rope("longrope")):
        (sharded, unsplit), batch = sharded_pair(model_type, config=config), packed(lengths)
        if is_direct:
            sharded.model.register_forward_hook(lambda *_: None)
        assert_close(sharded(**batch).logits, documents_alone(unsplit, batch, lengths).logits)


@pytest.mark.usefixtures("slow_paths")
def test_documents_whose_positions_have_several_axes():
    skip_if_absent("qwen3_5_text")
    (sharded, unsplit), batch = sharded_pair("qwen3_5_text"), packed(LENGTHS[:1])
    positions = batch["position_ids"].expand(4, 1, -1).clone()
    expected = by_document(lambda ids: unsplit.model(ids).last_hidden_state, LENGTHS[:1], batch)
    assert_close(sharded.model(batch["input_ids"], position_ids=positions).last_hidden_state, expected)
    positions[2, 0, 3] = 2  # As an image would make them.
    with pytest.raises(ValueError, match="each document a row"):
        sharded.model(batch["input_ids"], position_ids=positions)
