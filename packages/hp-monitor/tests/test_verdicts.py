"""The verdict at the top of a report."""

import json
import math
import os
import re
import stat

import pytest

from hp_monitor import read_verdict, write_report
from hp_monitor.verdict import sign_test

OVERFITS = {"training/total_loss": [None, 3, 2, 1], "eval/loss": [3, 1.5, 2, 2.5]}
LEARNS = {"training/total_loss": [None, 3, 2, 1], "eval/loss": [3, 2, 1.5, 1]}
STANDS = {"training/total_loss": [None, 3, 3, 3], "eval/loss": [3, 3, 3, 3]}
RISES = {"training/reward": [None, 0.1, 0.5, 0.9], "training/completion_length": [None, 5, 5, 5]}
RISES_UNSEEN = RISES | {"eval/reward": [0.1, None, None, 0.8]}


def scores(before, after, name="accuracy", margin=0.1, **keys):
    found = {"value": after, "low": after - margin, "high": after + margin, "records": 40}
    found |= {"base": before, "base_low": before - margin, "base_high": before + margin}
    summary = {"format_version": 1, "records": 50, "step": 3, "lower_is_better": [], "cut_off": 0}
    return summary | {"scores": {name: found}, "examples": []} | keys


TRADES = scores(0, 0.9, scores=scores(0, 0.9)["scores"] | scores(0.9, 0.1, "number_match")["scores"])


def page_of(folder, curves, summary=None, **notes):
    lines = (
        {"step": step} | {name: values[step] for name, values in curves.items() if values[step] is not None}
        for step in range(4)
    )
    (folder / "metrics.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    (folder / "run.json").write_text(json.dumps(notes))
    if summary:
        (folder / "eval").mkdir()
        (folder / "eval/scores.json").write_text(json.dumps(summary))
    write_report([folder], folder / "report.html")
    return (folder / "report.html").read_text()


def headlines(page):
    return re.findall('class="finding [a-z]+"><b>(.*?)</b>', page)


@pytest.mark.parametrize(
    ("curves", "summary", "verdict"),
    [
        (OVERFITS, scores(0, 0), "It overfitted."),
        (
            LEARNS,
            scores(0, 0.8, commonest_share={"accuracy": 0.75}),
            "It is not clearly better than one constant answer.",
        ),
        (LEARNS, scores(0, 0.8, commonest_share={"accuracy": 0.5}), "It worked."),
        (LEARNS, TRADES, "One score rose, and another fell."),
        (RISES_UNSEEN, TRADES, "One score rose, and another fell."),
        (OVERFITS, scores(0, 0.3, "tool_name_match"), "It overfitted."),
        (OVERFITS, scores(0.1, 0.9), "It worked."),
        (OVERFITS, scores(0, 0, step=1), "It learned too little: most answers are wrong."),
        (STANDS, scores(0.1, 0.9), "It worked."),
        (STANDS, scores(0.1, 0.1, "tool_arguments_match"), "It learned too little: most answers are wrong."),
        (LEARNS, scores(0.1, 0.9, held_out=None), "Its answers to these records are better."),
        (LEARNS, scores(0.6, 0.75, fixed=6, broken=0), "It worked."),
        (LEARNS, scores(0.6, 0.75, fixed=16, broken=10), "Its answers are not clearly better."),
        (LEARNS, scores(0.9, 0.82, fixed=0, broken=8), "Its answers got worse."),
        (LEARNS, scores(0, 1, fixed=4, broken=0), "Its answers are not clearly better."),
        (LEARNS, scores(0.6, 0.65, "chrf", better=30, worse=10), "It worked."),
        (LEARNS, scores(0.3, 0.6, "chrf", better=22, worse=18), "Its answers are not clearly better."),
        (LEARNS, scores(0.6, 0.65, "chrf", better=10, worse=30), "Its answers are not clearly better."),
        (RISES, None, "The reward rose on the training prompts."),
        (RISES, scores(0.7, 0.7), "Its answers are not clearly better."),
        (RISES_UNSEEN, scores(0.1, 0.8), "The reward rose."),
        (RISES_UNSEEN, scores(0.6, 0.65), "The reward rose, but no score is clearly better."),
        (RISES_UNSEEN, scores(0.9, 0.2), "Its answers got worse."),
        ({"training/unscored_completions": [None, 1, 1, 1]}, None, "No completion was scored."),
    ],
)
def test_a_run_gets_one_verdict(curves, summary, verdict, tmp_path):
    page = page_of(tmp_path, curves, summary)
    assert headlines(page) == [verdict]
    assert not ("overfitted" in page and "rain longer" in page)
    assert page.count("Next:") == 1 and str(read_verdict(tmp_path)).startswith(verdict)


@pytest.mark.parametrize("curves", [LEARNS, OVERFITS, RISES, RISES_UNSEEN, RISES | {"eval/reward": [1] * 4}])
def test_a_verdict_has_the_scores_their_paired_test_and_one_next_step(curves, tmp_path):
    page_of(tmp_path, curves, scores(0.6, 0.7, fixed=5, broken=1))
    verdict, next_step = str(read_verdict(tmp_path)).splitlines()
    assert "accuracy went from 0.60 to 0.70 on 40 held-out records." in verdict
    assert "fixed 5 and broke 1 (paired sign test: p = 0.219)" in verdict  # 14 of the 64 splits
    assert next_step.startswith("Next: ") and next_step.removeprefix("Next: ") not in verdict


@pytest.mark.parametrize("curves", [LEARNS, {"training/total_loss": [None, 3, 2, 1]}, RISES, RISES_UNSEEN])
def test_scores_on_training_records_are_only_recall(curves, tmp_path):
    page = page_of(tmp_path, curves, scores(0.1, 0.9, held_out=False))
    assert "held-out" not in page and "It worked" not in page
    assert "Recall of training records" in page and "on 40 records that it was trained on" in page
    assert 'class="after" style="width:90.0%"' in page


def test_a_run_without_scores_has_one_next_step_too(tmp_path):
    assert "run eval" not in page_of(tmp_path, STANDS)
    page_of(tmp_path, LEARNS)
    assert read_verdict(tmp_path).next_step == "To score its answers, run eval on this folder."


def test_the_verdict_is_about_the_exported_step(tmp_path):
    assert headlines(page_of(tmp_path, OVERFITS, exported_step=1))[0].startswith("The loss fell")
    stale = scores(0.1, 0.9, step=1)
    assert headlines(page_of(tmp_path, OVERFITS, stale, exported_step=3))[0] == "It overfitted."


@pytest.mark.parametrize(
    ("deviations", "named"),
    [([None, 0, 0, 0], True), ([None, 0, 0.2, 0], False), ([None, None, 0, 0], False)],
)
def test_a_reward_that_never_varied_is_in_the_verdict(deviations, named, tmp_path):
    curves = RISES_UNSEEN | {"training/reward_std/tags": deviations, "training/reward/tags": [None, 0, 0, 0]}
    verdict = headlines(page_of(tmp_path, curves))[0]
    assert verdict == ("The reward rose, though tags never varied." if named else "The reward rose.")


def test_the_sign_test_is_the_binomial_tail():
    for fixed, broken in ((0, 0), (6, 0), (3, 11), (40, 40), (700, 610)):
        count = fixed + broken
        uneven = (k for k in range(count + 1) if abs(2 * k - count) >= abs(fixed - broken))
        assert sign_test(fixed, broken) == pytest.approx(sum(math.comb(count, k) for k in uneven) / 2**count)


@pytest.mark.parametrize(
    ("noted", "quoted", "mode"), [(0o600, 0o644, 0o600), (None, 0o640, 0o640), (0o666, 0o644, 0o644)]
)
def test_a_report_is_no_more_readable_than_what_it_quotes(noted, quoted, mode, tmp_path):
    umask = os.umask(0o022)
    (tmp_path / "rollouts.jsonl").touch(quoted)
    page_of(tmp_path, LEARNS, data_mode=noted)
    os.umask(umask)
    assert stat.S_IMODE((tmp_path / "report.html").stat().st_mode) == mode
