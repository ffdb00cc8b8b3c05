"""What `profile()` records, prints and saves."""

import json
import sys
from itertools import pairwise
from xml.etree import ElementTree

import pytest

from shardpipe import FastPaths
from shardpipe.partition.layout.schedule import one_f_one_b
from tests.meddling import at, fail, raises
from tests.oracle import make_batch, sharded_pair


@pytest.fixture(scope="module")
def profile():
    model, _ = sharded_pair("gpt2", ["cpu"] * 3, micro_batch_size=1)
    model.stages[0].register_forward_hook(lambda *_: None)  # Or stages as tiny as these would share one thread.
    with model.profile() as profile:
        model.forward_backward(**make_batch())
        model.score(**make_batch((4, 3)))
    model.forward_backward(**make_batch())  # Not recorded.
    return profile


def test_the_timeline_is_the_schedule_in_causal_order(profile):
    for line, actions in zip(profile.timeline, one_f_one_b(3, 5).stages, strict=True):
        assert [str(span.action) for span in line] == [*map(str, actions), "F0", "F1"]
        assert all(0 <= a.start < a.stop <= b.start < b.stop <= profile.seconds for a, b in pairwise(line))
    for earlier, later in pairwise({span.action: span for span in line[:10]} for line in profile.timeline):
        for action in earlier:
            first, second = (earlier, later) if action.kind == "F" else (later, earlier)
            assert first[action].stop <= second[action].start + 1e-3  # The stages' origins are read in turn.


def test_busy_shares_and_the_summary(profile):
    worked = [sum(span.stop - span.start for span in line) for line in profile.timeline]
    assert profile.busy == pytest.approx([seconds / profile.seconds for seconds in worked])
    title, _, *rows = str(profile).partition("\n\n")[0].splitlines()
    assert title.startswith("2 pipelined calls")
    assert [row.split()[:3] for row in rows] == [[str(i), "cpu", f"{b:.0%}"] for i, b in enumerate(profile.busy)]


def test_without_overlap_the_shares_sum_to_at_most_one():
    model, _ = sharded_pair("gpt2", fast_paths=FastPaths(overlap=False), micro_batch_size=1)
    with model.profile() as profile:
        model.forward_backward(**make_batch())
    assert 0 < sum(profile.busy) <= 1


def test_the_trace_has_a_named_track_for_each_stage(profile, tmp_path):
    profile.save(tmp_path / "trace.json")
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert [event["args"]["name"] for event in events if event["ph"] == "M"] == [f"stage {i} (cpu)" for i in range(3)]
    slices = [(event["name"], event["ts"], event["dur"]) for event in events if (event["ph"], event["tid"]) == ("X", 1)]
    assert slices == [(str(action), a * 1e6, (b - a) * 1e6) for action, a, b in profile.timeline[1]]


def test_pictures(profile, tmp_path):
    pytest.importorskip("matplotlib")
    profile.save(tmp_path / "stages.PNG")
    profile.save(str(tmp_path / "stages.svg"))
    assert (tmp_path / "stages.PNG").read_bytes().startswith(b"\x89PNG")
    styles = [element.get("style", "") for element in ElementTree.parse(tmp_path / "stages.svg").iter()]
    forwards, backwards = (sum(f"fill: {colour}" in style for style in styles) for colour in ("#4c78a8", "#f58518"))
    assert (forwards, backwards) == (3 * 7 + 1, 3 * 5 + 1)  # One of each is in the legend.


def test_what_cannot_be_saved_is_explained(profile, tmp_path, monkeypatch):
    with pytest.raises(ValueError, match=r"\.json, \.svg or \.png"):
        profile.save(tmp_path / "stages.txt")
    monkeypatch.setitem(sys.modules, "matplotlib.figure", None)
    with pytest.raises(ImportError, match="needs matplotlib"):
        profile.save(tmp_path / "stages.svg")
    assert not list(tmp_path.iterdir())


def test_a_profile_of_nothing_or_of_a_failed_call_can_be_read():
    model, _ = sharded_pair("gpt2", micro_batch_size=1)
    with model.profile() as profile:
        assert profile.busy == [0, 0] and str(profile).startswith("0 pipelined calls")
        with at(model.stages[1], "F", 1, fail):
            assert raises(ZeroDivisionError, model.forward_backward, **make_batch())
    assert [str(span.action) for span in profile.timeline[1]] == ["F0", "B0"]
