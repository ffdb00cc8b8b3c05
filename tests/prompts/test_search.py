import json
import math
from collections import Counter
from dataclasses import asdict, replace
from itertools import islice
from unittest import mock

import pytest
import torch
from tokenizers import processors

from shardpipe import ShardedModel, search_prompt
from shardpipe.prompts import fixed_context, search_loss
from shardpipe.prompts.data.examples import Example, as_examples, builtin_task, replies
from shardpipe.prompts.encoding import Encoded, Encoder
from shardpipe.prompts.label_scores import extensions, label_scores
from shardpipe.prompts.layout import PLACES, Layout
from shardpipe.prompts.search_judge import Judge
from shardpipe.prompts.search_loss import Marks, SearchLoss
from shardpipe.prompts.search_proposals import starts
from shardpipe.prompts.search_samples import EvenBatchOrder, split
from shardpipe.prompts.task import Task, frozen
from shardpipe.prompts.text_prompt import TextPrompts
from tests.oracle import assert_close
from tests.prompts.chats import chat_tokenizer, messages
from tests.prompts.tiny_lm import PAIRS, loss_alone, mean_loss, train_tokenizer

pytestmark = pytest.mark.filterwarnings("ignore:no prompt that the search tried")

SMALL = {"prompt_length": 4, "steps": 3, "candidates": 4}
LABELS = ["food", "music"]
FREE = [(text, f"{target} {i}") for i, (text, target) in enumerate(PAIRS)]


def under(prompt, pairs):
    return [(f"{prompt}\n{text}", target) for text, target, *_ in pairs]


def among_labels(unsplit, tokenizer, pairs, embeds=None):
    """The loss and the accuracy."""
    losses = [loss_alone(unsplit, tokenizer, text, label, embeds)[0] for text, *_ in pairs for label in LABELS]
    scores, truth = -torch.stack(losses).view(-1, 2), torch.tensor([LABELS.index(pair[1]) for pair in pairs])
    return torch.nn.functional.cross_entropy(scores, truth), (scores.argmax(1) == truth).float().mean()


def loss_for(model, encoder, examples, labels):
    prompts = TextPrompts(encoder, examples[0])
    return SearchLoss(Task(model, encoder, examples, [], 1, 0), prompts, labels), prompts


def test_the_text_found_has_the_figures_reported(model, tokenizer, unsplit, tmp_path, monkeypatch):
    monkeypatch.setattr(search_loss, "_MOST_SCALE", 1.0)
    result = search_prompt(model, tokenizer, PAIRS, eval=PAIRS, out=tmp_path, **SMALL)
    assert tokenizer(result.text).input_ids == result.ids
    assert len(result.ids) == 4
    assert result.text.isprintable()
    assert_close(torch.tensor(result.after.loss), mean_loss(unsplit, tokenizer, under(result.text, PAIRS)))
    learned, aside = split(as_examples(PAIRS), LABELS, 192, 0)
    figures = result.set_aside
    expected = [among_labels(unsplit, tokenizer, pairs) for pairs in (aside, under(result.text, aside))]
    assert_close(torch.tensor([figures.loss_before, figures.accuracy_before]), torch.stack(expected[0]))
    assert_close(torch.tensor([figures.loss, figures.accuracy]), torch.stack(expected[1]))
    assert_close(torch.tensor(result.losses[-1]), among_labels(unsplit, tokenizer, under(result.text, learned))[0])
    assert (tmp_path / "prompt.txt").read_text() == result.text + "\n"
    metrics = json.loads((tmp_path / "metrics.json").read_text())
    assert (metrics["eval_loss"], metrics["set_aside"]) == (result.after.loss, asdict(figures))
    assert metrics["beats_no_prompt"] is result.beats_no_prompt


def test_the_seed_decides_the_result_and_eval_has_no_say(model, tokenizer):
    options = SMALL | {"steps": 1}
    alone = search_prompt(model, tokenizer, PAIRS, **options)
    evaluated = search_prompt(model, tokenizer, PAIRS, eval=[("Toast", "music"), ("Rain", "weather")], **options)
    assert replace(evaluated, before=None, after=None) == alone
    assert search_prompt(model, tokenizer, PAIRS, seed=1, **options).losses != alone.losses


@pytest.mark.parametrize("pairs", [PAIRS, FREE], ids=["labels", "free text"])
def test_a_step_offers_the_best_of_the_swaps_that_the_one_hot_gradient_ranks_first(
    model, tokenizer, unsplit, pairs, monkeypatch
):
    learned, _ = split(as_examples(pairs), LABELS if pairs is PAIRS else [], 192, 0)

    def loss(prompt, embeds=None):
        rows = under(prompt, learned)
        if pairs is FREE:
            return mean_loss(unsplit, tokenizer, rows, embeds)
        return among_labels(unsplit, tokenizer, rows, embeds)[0]

    start, table = tokenizer("The the the").input_ids, unsplit.get_input_embeddings().weight
    one_hot = torch.nn.functional.one_hot(torch.tensor(start), len(table)).float().requires_grad_()
    loss("", one_hot @ table).backward()
    readable = torch.tensor(TextPrompts(Encoder(tokenizer), Example("a", "a")).readable_ids(len(table)))
    best = readable[one_hot.grad[:, readable].topk(3, largest=False).indices].tolist()
    swaps = [[*start[:at], token, *start[at + 1 :]] for at, tokens in enumerate(best) for token in tokens]
    surviving = [ids for ids in swaps if tokenizer(tokenizer.decode(ids)).input_ids == ids]
    monkeypatch.setattr(search_loss, "_MOST_SCALE", 1.0)
    with mock.patch.object(Judge, "challenge", return_value=False) as challenge:
        result = search_prompt(model, tokenizer, pairs, init_text="The the the", steps=1, top_k=3, candidates=99)
    challenge.assert_called_once_with(min(surviving, key=lambda ids: loss(tokenizer.decode(ids))))
    assert result.ids == start  # since the judge refused the swap
    assert result.losses == pytest.approx([loss("The the the").item()], rel=1e-4)


def test_a_step_scores_all_its_candidates_in_one_call_that_shares_prompts_and_texts(model, tokenizer):
    calls, score = [], ShardedModel.score

    def counted(self, **inputs):
        with self.profile() as profile:
            result = score(self, **inputs)
        calls.append((len(inputs["input_ids"]), profile))
        return result

    options = {"init_text": " ".join(["the"] * 40), "steps": 2, "batch_size": 4, "candidates": 5, "set_aside": 1}
    with mock.patch.object(ShardedModel, "score", counted):
        search_prompt(model, tokenizer, PAIRS, **options)
    of_steps = [(rows, profile) for rows, profile in calls if rows != len(LABELS)]  # The others judge on one example.
    assert [rows for rows, _ in of_steps] == [(1 + 5) * 4 * len(LABELS)] * 2
    assert all(profile.tokens_computed < profile.tokens_given / 3 for _, profile in of_steps)


@pytest.mark.parametrize(("place", "chat"), [*((place, True) for place in PLACES[1:]), ("after-text", False)])
def test_the_gradient_is_that_of_the_scored_rows_wherever_the_prompt_stands(model, unsplit, place, chat):
    encoder = Encoder(chat_tokenizer(), Layout(place, chat=chat))
    examples = list(replies(as_examples([messages("Toast", "food", "She sang", "music")] if chat else PAIRS[2:4])))
    loss, prompts = loss_for(model, encoder, examples, LABELS)
    ids = prompts.ids_of("The soup")
    embeds, losses = unsplit.transformer.wte(torch.tensor(ids)).requires_grad_(), []
    for row in (prompts.encode(ids, each) for each in loss.asked(examples)):
        at, tokens = next(i for i in range(len(row.ids)) if row.ids[i : i + len(ids)] == ids), torch.tensor(row.ids)
        plain = unsplit.transformer.wte(tokens)
        logits = unsplit(inputs_embeds=torch.cat([plain[:at], embeds, plain[at + len(ids) :]])[None]).logits[0]
        targets = tokens[row.target_start :]
        losses.append(torch.nn.functional.cross_entropy(logits[-len(targets) - 1 : -1], targets, reduction="sum"))
    expected = torch.nn.functional.cross_entropy(-torch.stack(losses).view(2, 2), torch.tensor([0, 1]))
    expected.backward()
    with frozen(model):
        assert_close(loss.gradient(ids, examples), embeds.grad)
        assert loss.marks([ids], examples)[0].loss == pytest.approx(expected.item(), rel=1e-4)


@pytest.mark.parametrize("labels", [LABELS, []], ids=["labels", "free"])
def test_a_system_prompt_is_computed_once_for_the_whole_search(model, labels):
    encoder = Encoder(chat_tokenizer(), Layout("before-text", chat=True, system="The soup and the toast. " * 3))
    examples, found = list(replies(as_examples([messages("Toast", "food"), messages("She sang", "music")]))), []
    for least in (8, math.inf):
        loss, prompts = loss_for(model, encoder, examples, labels)
        ids = prompts.ids_of("The soup")
        with frozen(model), mock.patch.object(fixed_context, "_LEAST_TOKENS", least):
            loss.gradient(ids, examples)
            with model.profile() as profile:
                found.append((loss.gradient(ids, examples), loss.marks([ids], examples)[0].loss, profile))
    (gradient, value, kept), (expected_gradient, expected_value, whole) = found
    assert_close(gradient, expected_gradient)
    assert value == pytest.approx(expected_value, rel=1e-5)
    assert kept.tokens_computed <= whole.tokens_computed - 2 * 15


def test_a_label_that_starts_others_keeps_only_what_does_not_go_on_to_them():
    rows = [Encoded([7, *target], 1) for target in ([1], [1, 0], [1, 0, 0], [1, 1], [2])]
    losses = -torch.tensor([[0.8, 0.3, 0.1, 0.4, 0.2]]).log().requires_grad_()
    scores = label_scores(losses, extensions(rows, 5))
    assert_close(scores.exp(), torch.tensor([[0.1, 0.2, 0.1, 0.4, 0.2]]))
    assert torch.autograd.grad(scores.sum(), losses)[0].isfinite().all()


def test_only_scores_that_hardly_differ_between_examples_are_scaled_up():
    lean, apart = torch.tensor([5.0, 0.0]), torch.tensor([[1.0, -1.0], [-1.0, 1.0]])
    scales = [search_loss._scale_for(lean + spread * apart) for spread in (2, 0.3, 0.01, 0)]
    assert scales == pytest.approx([1, 2, 4, 1], rel=1e-4)


def test_the_judge_drops_a_poor_prompt_early_and_never_trades_away_accuracy():
    known = {0: (0.8, True), 1: (0.9, True), 2: (math.nan, True), 3: (0.1, False), 4: (0.7, True)}
    scored = Counter()

    def marks(prompts, examples):
        ((prompt,),), count = prompts, len(examples)
        scored[prompt] += count
        return [Marks((known[prompt][0],) * count, (1,) * count, (known[prompt][1],) * count)]

    judge = Judge(mock.Mock(marks=marks), range(40), Marks((1.0,) * 40, (1,) * 40, (True,) * 40), [0])
    assert [judge.challenge([prompt]) for prompt in (1, 2, 3, 4, 1)] == [False, False, False, True, False]
    assert scored == {0: 40, 1: 10, 2: 10, 3: 40, 4: 40}
    assert (judge.best, judge.beats_no_prompt) == ([4], True)


@pytest.mark.parametrize(("no_prompt", "beats"), [(0.0, False), (1e9, True)])
def test_it_says_if_no_prompt_beats_having_none(model, tokenizer, tmp_path, recwarn, no_prompt, beats):
    with mock.patch.object(SearchLoss, "calibrate", return_value=Marks((no_prompt,), (1,))):
        result = search_prompt(model, tokenizer, FREE[:2], out=tmp_path, **SMALL | {"steps": 1})
    assert result.beats_no_prompt is json.loads((tmp_path / "metrics.json").read_text())["beats_no_prompt"] is beats
    assert [each.filename for each in recwarn if "beats having none" in str(each.message)] == [__file__] * (not beats)
    assert len(result.ids) == 4


def test_samples_have_the_labels_in_proportion_and_never_meet():
    examples = as_examples([(f"text {i}", label) for i, label in enumerate("a" * 90 + "b" * 30 + "c")])
    learned, aside = split(examples, list("abc"), 40, 0)
    assert sorted(learned + aside) == sorted(examples)
    assert [Counter(each.target for each in aside[:n]) for n in (8, 40)] == [{"a": 6, "b": 2}, {"a": 30, "b": 10}]
    for batch in islice(EvenBatchOrder(learned, list("abc"), 8, 0).batches(), 5):
        assert sum(each.target == "b" for each in batch) == 2
    assert [len(split(examples[:count], [], 30, 0)[1]) for count in (1, 2, 9, 121)] == [0, 1, 3, 30]


def test_one_example_judges_its_own_prompt(model, tokenizer, unsplit):
    result = search_prompt(model, tokenizer, PAIRS[:1], **SMALL | {"steps": 1})
    assert (result.set_aside.examples, result.set_aside.accuracy) == (0, None)
    expected = mean_loss(unsplit, tokenizer, under(result.text, PAIRS[:1]))
    assert_close(torch.tensor(result.set_aside.loss), expected)


def test_starts_name_the_labels_at_the_length_asked_for(tokenizer):
    examples = builtin_task()[0]
    prompts = TextPrompts(Encoder(tokenizer), examples[0])
    found = starts(prompts, examples, LABELS, 14, 0)
    assert all(len(ids) == 14 and prompts.survives(ids) for ids in found)
    for form in ("Topic: food Topic: music", "Topic: music Topic: food", "food, music"):
        assert any(form in prompts.text_of(ids) for ids in found)
    assert starts(prompts, examples, ["a label that is far too long", "and so is this one"], 2, 0) == []


def test_a_template_s_space_before_the_turn_is_not_a_part_of_the_text():
    tokenizer = train_tokenizer()
    tokenizer.add_tokens([" A", " The"])  # A real vocabulary has them.
    tokenizer.chat_template = "User: {{ messages[0].content }}<end>Assistant:"  # as SmolVLM's
    prompts = TextPrompts(Encoder(tokenizer, Layout(chat=True)), Example("Toast", "a"))
    assert prompts.text_of(prompts.filler(3)) == "the the the"
    assert prompts.text_of(ids := prompts.ids_of("the soup")) == "the soup"
    assert (
        prompts.encode(ids, Example("Rice", "a")).ids[:-1] == tokenizer("User: the soup\nRice<end>Assistant:").input_ids
    )


@pytest.mark.parametrize("place", PLACES[2:])
def test_an_empty_start_is_refused_and_not_taken_from_the_first_example(tokenizer, place):
    with pytest.raises(ValueError, match="--init-text '' has no tokens"):
        TextPrompts(Encoder(tokenizer, Layout(place)), Example("The soup needs salt.", "food")).ids_of("")


def test_an_interrupted_search_leaves_its_best_prompt(model, tokenizer, tmp_path):
    with mock.patch.object(SearchLoss, "gradient", side_effect=KeyboardInterrupt), pytest.raises(KeyboardInterrupt):
        search_prompt(model, tokenizer, PAIRS, out=tmp_path, **SMALL)
    metrics = json.loads((tmp_path / "metrics.json").read_text())
    assert (tmp_path / "prompt.txt").read_text() == tokenizer.decode(metrics["prompt_ids"]) + "\n"
    assert (len(metrics["prompt_ids"]), metrics["set_aside"]["examples"]) == (4, 2)


def test_an_example_that_is_too_long_is_refused_at_once_even_if_it_is_set_aside(model, tokenizer):
    for pairs in ([("a " * 100, "b"), ("a", "c")], [("a", "c"), ("a " * 100, "b")]):
        with pytest.raises(ValueError, match="exceed the model's 96 positions"):
            search_prompt(model, tokenizer, pairs)


@pytest.mark.parametrize("byte_level", [True, False])
def test_tokens_that_their_text_would_not_give_back_are_rejected(byte_level):
    tokenizer = train_tokenizer(byte_level=byte_level)
    start = processors.TemplateProcessing(single="<end> $A", special_tokens=[("<end>", 0)])
    tokenizer.backend_tokenizer.post_processor = start
    prompts = TextPrompts(Encoder(tokenizer), Example("Toast", "a"))
    assert prompts.opening == [0]
    assert prompts.text_of(ids := prompts.ids_of("The soup")) == "The soup"
    assert prompts.survives(ids)
    assert len(prompts.filler(5)) == 5
    assert not prompts.survives([*ids, *tokenizer.convert_tokens_to_ids(list("ing"))])
    readable = {tokenizer.decode(i).strip() for i in prompts.readable_ids(len(tokenizer))}
    assert {"the", "."} <= readable
    assert not {"ing", "<end>", "", "\ufffd"} & readable


def test_a_start_that_loses_its_full_stop_says_so():
    tokenizer = train_tokenizer()
    tokenizer.add_tokens([".\n"])  # as Qwen and Llama 3 have
    prompts = TextPrompts(Encoder(tokenizer), Example("The soup needs salt", "food"))
    with pytest.warns(UserWarning, match="starts from 'The soup'"):
        assert prompts.text_of(prompts.ids_of("The soup.")) == "The soup"
