"""`eval` of a reward model: how many pairs its export ranks right, and how many the length alone does."""

from dataclasses import replace
from datetime import date
from statistics import fmean
from typing import Any

from hp_base import InputError, counted, note, say
from hp_data import MediaReader, Record, RecordEncoder, RecordError, Sample, bad_record
from hp_eval import MediaPrompt, RewardModel, against_length, pair_scores, score_table, summarize, write_lines
from hp_mesh import choose_device
from hp_monitor import judge_ranking
from hp_trainer.app import App
from hp_trainer.inference.selection import new_file, records_to_score
from hp_trainer.inference.target import Target
from hp_trainer.runtime.process import no_progress_bars
from hp_trainer.trainer.model.preprocessor import Preprocessor


def evaluate_ranking(target: Target, data: list[str] | None, app: App, *, quiet: bool) -> dict[str, Any]:
    """Score both answers of each pair in plain transformers, write the rewards, and return the summary."""
    config = target.as_exported
    if "eval.metrics" in target.asked:
        raise InputError(f"{target.model} is a reward model, and writes no answers.\nRemove eval.metrics.")
    device = choose_device(config.training.device if "training.device" in target.asked else "auto")
    model = RewardModel(target.model, device.torch)
    preprocessor = Preprocessor.open(config, date.today(), app.media_for(config), learn_from="pairs")
    settings = replace(
        preprocessor.settings, scored_before=-1 if model.pad_token_id is None else model.pad_token_id
    )
    settings = settings if config.data.max_seq_len else replace(settings, max_seq_len=model.context + 1)
    selection, encoder = (
        records_to_score(target, data, settings, app),
        RecordEncoder(preprocessor.tokenizer, settings),
    )
    pairs = [(record, samples) for record in selection.records if (samples := _pair(encoder, record))]
    if not pairs:
        raise InputError("there is no pair to score.\nGive some with --data.")
    if count := len(selection.records) - len(pairs):
        note(f"the scores leave out {counted(count, 'pair')} with equal answers, or too long a one")
    if selection.trained_on and selection.held_out:
        note(f"the scores leave out {counted(selection.trained_on, 'record')} whose prompt training saw")
    with no_progress_bars():
        rewards = model.score([_encoding(one, settings.media) for _, pair in pairs for one in pair])
    both = list(zip(rewards[0::2], rewards[1::2], strict=True))
    longer_by = [len(chosen) - len(rejected) for _, (chosen, rejected) in pairs]
    each = pair_scores([chosen - rejected for chosen, rejected in both], longer_by)
    lines: list[Any] = [
        {"origin": str(record.origin), "chosen": chosen, "rejected": rejected}
        | {"scores": {name: values[at] for name, values in each.items()}}
        for at, ((record, _), (chosen, rejected)) in enumerate(zip(pairs, both, strict=True))
    ]
    file, mode = new_file(target, selection)
    write_lines(file, lines, mode)
    scores, counts = summarize(lines), against_length(each)
    if not quiet:
        which = {True: "held-out pair", False: "trained pair", None: "pair"}[selection.held_out]
        say(score_table(scores, f"Scores on {counted(len(lines), which)}"))
        say(f"\nEach answer's reward is in {file}.")
        if selection.held_out is not False:
            finding = judge_ranking({name: fmean(values) for name, values in each.items()} | counts)
            say(f"\n{finding.headline} {finding.detail}")
    known = {"held_out": selection.held_out, "trained_on": selection.trained_on}
    return {"records": len(lines), "scores": scores, **known, **counts, "answers": str(file)}


def _pair(encoder: RecordEncoder, record: Record) -> list[Sample]:
    try:
        return encoder.samples(record)
    except RecordError as error:
        raise bad_record(record.origin, str(error)) from None


def _encoding(sample: Sample, reader: MediaReader | None) -> Any:
    ids = sample.input_ids[:-1].tolist()  # The last token only stands for the score.
    return MediaPrompt.of(ids, sample.media, reader) if sample.media and reader else {"input_ids": ids}
