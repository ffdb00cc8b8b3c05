"""The table of rules, and the manual's list of exclusions. `python -m tests.test_rules` writes that list anew."""

import re
from dataclasses import fields
from pathlib import Path

from shardpipe import FastPaths
from shardpipe.partition.decision import decide
from shardpipe.partition.facts import Facts, Watching
from shardpipe.partition.rules import PADDING, PIPELINE, RULES, SHARING, SWITCHED_OFF

PAGE = Path(__file__).parents[1] / "docs" / "fast-paths.md"
LIST = re.compile(r"(?<=<!-- rules -->\n).*?(?=<!-- end of rules -->)", re.DOTALL)


def exclusions():
    rows = {}
    for rule in RULES:
        when = rule.when or rule.reason[0].upper() + rule.reason[1:]
        rows.setdefault((when, rule.rules_out), rule.remedy)
    lines = ["| When | Ruled out | Remedy |", "|---|---|---|"]
    for (when, names), remedy in rows.items():
        words = {PIPELINE: "All", PADDING: "padding", "sharing": "sharing"}
        listed = ", ".join(words.get(name, f"`{name}`") for name in names.replace(SHARING, "sharing").split())
        lines.append(f"| {when} | {listed[0].upper()}{listed[1:]} | {remedy} |".replace("|  |", "| |"))
    return "\n" + "\n".join(lines) + "\n\n"


def test_the_manual_lists_the_rules():
    listed = LIST.search(PAGE.read_text(encoding="utf-8"))[0]
    assert listed == exclusions(), "run `python -m tests.test_rules`"
    assert "{}" not in listed, "a rule whose reason has a blank needs a `when`"


def test_rules_name_only_what_can_be_ruled_out():
    named = {name for rule in RULES for name in rule.rules_out.split()}
    assert named <= {PIPELINE, PADDING, *(field.name for field in fields(FastPaths))}


def test_unknown_facts_rule_nothing_out():
    assert decide(Facts()).reasons == {}


def test_the_first_reason_is_the_one_told():
    decision = decide(Facts(switched_off=["pack"], micro_batch_size=2, watching=Watching(interventions=True)))
    assert not decision.is_direct
    assert decision.reasons["pack"] == SWITCHED_OFF
    assert "intervene" in decision.reasons["token_chunks"]
    assert "micro_batch_size" in decision.reasons["lend_head"]
    assert decision.allows("share_prompt")


if __name__ == "__main__":
    PAGE.write_text(LIST.sub(lambda _: exclusions(), PAGE.read_text(encoding="utf-8")), encoding="utf-8")
