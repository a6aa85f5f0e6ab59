"""`compare`: finished runs answer the same records, which none of them was trained on."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from statistics import fmean
from typing import Any

from hp_base import PUBLIC, InputError, counted
from hp_data import Record
from hp_eval import WIN_RATE, EvaluationSet, Line, first_metric, scores_of
from hp_trainer.app import App
from hp_trainer.comparison.standings import Entry, Lead, Standings
from hp_trainer.config.schema import Config
from hp_trainer.inference.evaluate import (
    Evaluation,
    add_win_rates,
    evaluation_set,
    scorer_and_player,
)
from hp_trainer.inference.generator import Generator, open_target
from hp_trainer.inference.selection import Selection, new_file, records_to_score
from hp_trainer.inference.trust import trusted_player

# These differ between runs that train alike.
_BOOKKEEPING = ("eval.", "training.eval_", "training.stop_at_step", "checkpoint.resume")


def compare(
    app: App,
    names: Sequence[str],
    settings: Sequence[str],
    data: list[str] | None,
    to: Path | None,
    *,
    as_json: bool,
) -> dict[str, Any]:
    """Score each run's export as `eval` does, with the first run's metrics."""
    targets = [open_target(name, settings, app.schema, data) for name in names]
    generators = [Generator(target, app) for target in targets]
    selections = _in_common(
        [
            records_to_score(
                replace(target, config=_unlimited(target.config)), data, one.prompt_format.settings, app
            )
            for target, one in zip(targets, generators, strict=True)
        ],
        targets[0].config.eval.max_records if "eval.max_records" in targets[0].asked else None,
    )
    (scorer, player), sets = scorer_and_player(targets[0], app, generators[0], {}), list[EvaluationSet]()
    for target, selection, generator in zip(targets, selections, generators, strict=True):
        player = trusted_player(target, app, {}, generator.prompt_format) if sets else player
        sets.append(evaluation_set(target, selection, generator, scorer, player, served=False))
        if list(sets[-1].scorer.functions) != list(sets[0].scorer.functions):
            sets[-1] = evaluation_set(target, selection, generator, sets[0].scorer, player, served=False)
    flat = [target.config.flat() for target in targets]
    keys = [
        k for k in flat[0] if not k.startswith(_BOOKKEEPING) and any(one[k] != flat[0][k] for one in flat)
    ]
    entries, answers, mode = [], {}, PUBLIC
    for name, target, selection, generator, questions, own in zip(
        names, targets, selections, generators, sets, flat, strict=True
    ):
        evaluation = Evaluation(questions, target.config, *new_file(target, selection))
        lines = evaluation.of_model(name, evaluation.file, generator.model, questions.labels)
        answers[evaluation.file], mode = lines, mode & evaluation.mode
        step = target.run.exported_step() if target.run else None
        entries.append(Entry(Path(name), {key: own[key] for key in keys}, step, lines))
    add_win_rates(sets[0], answers, mode)
    metric, signs = first_metric(entries[0].lines), sets[0].signs | {WIN_RATE: 1}
    entries.sort(key=lambda entry: -signs.get(metric, 1) * fmean(scores_of(entry.lines, metric) or [0]))
    winner = _only(entries[0].lines, metric)
    leads = [Lead.of(winner, _only(other.lines, metric), other.path, signs) for other in entries[1:]]
    held_out = {one.held_out for one in selections}
    which = "that training saw" if False in held_out else "held out" if held_out == {True} else ""
    heading = f"Scores on {counted(len(winner), 'record')} {which}".strip()
    report = to or next((one.run.path for one in targets if one.run), Path()) / "compare.html"
    return Standings(entries, metric, heading, leads).show(report, as_json=as_json)


def _unlimited(config: Config) -> Config:
    return config.model_copy(update={"eval": config.eval.model_copy(update={"max_records": None})})


def _only(lines: Sequence[Line], metric: str) -> list[Line]:
    return [line | {"scores": {metric: line["scores"].get(metric)}} for line in lines]


def _in_common(selections: Sequence[Selection], most: int | None) -> list[Selection]:
    """Keep the records that every selection has, in one order. Each run has read them with its own keys."""

    def key_of(record: Record) -> str:
        return repr(([turn for turn in record.messages if turn.role != "system"], record.prompt_ids))

    each = [{key_of(record): record for record in one.records} for one in selections]
    common = [key for key in each[0] if all(key in own for own in each)][:most]
    if not common or {True, False} <= {one.held_out for one in selections}:
        raise InputError(
            "there is no record that all of these runs have held out.\n"
            "Give records that none of them saw with --data."
        )

    def was_trained(record: Record) -> bool:
        return any(one.was_trained(record) for one in selections)

    return [
        replace(one, records=[own[key] for key in common], was_trained=was_trained)
        for one, own in zip(selections, each, strict=True)
    ]
