"""The system prompt, template variables and added tokens that a data set hands to the export."""

import pytest
from loading import load, pairs, turns
from styles import styled


def with_systems(*counts):
    systems = [system for system, count in counts for _ in range(count)]
    return [row | ({"system": s} if s else {}) for row, s in zip(pairs(len(systems)), systems, strict=True)]


@pytest.mark.parametrize(
    ("counts", "dominant"),
    [
        ([("Be brief. ", 1), ("Be brief.", 39)], "Be brief."),
        ([("Be  brief.\n", 15), ("Be brief.", 25)], "Be brief."),
        ([("Be kind.", 3), (None, 1), ("Be brief.", 36)], "Be brief."),
        ([("Be kind.", 15), ("Be brief.", 25)], None),
        ([(None, 6), ("Be brief.", 34)], "Be brief."),
        ([(None, 15), ("Be brief.", 25)], None),
    ],
)
def test_the_system_prompt_is_the_dominant_one(counts, dominant):
    assert load([*with_systems(*counts), {"text": "No turns."}]).system_prompt == dominant


def test_the_system_prompt_survives_many_rare_ones():
    rare = [(f"Rule {number}", 1) for number in range(130)]
    assert load(with_systems(*rare, ("Be brief.", 530))).system_prompt == "Be brief."


def test_the_configs_system_prompt_counts_where_none_is_dominant():
    assert load(with_systems((None, 1), ("Be brief.", 39)), system="Hm.").system_prompt == "Be brief."
    assert load(with_systems((None, 9), ("Be brief.", 9)), system="Hm.").system_prompt == "Hm."
    assert load(with_systems(("Be brief.", 4)), system="Hm.").system_prompt == "Be brief."


def test_only_variables_that_the_records_agree_on_are_passed_on():
    rows = [row | {"chat_template_kwargs": {"fast": False, "n": n}} for n, row in enumerate(pairs(4))]
    assert load(rows).template_kwargs == {"fast": False}


def test_learned_tokens_are_the_added_ones_among_the_targets():
    assert load([turns("q", "a")]).learned_tokens == [styled("chatml").convert_tokens_to_ids("<|im_end|>")]
