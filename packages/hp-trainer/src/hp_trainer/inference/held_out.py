"""Which records `eval` scores: a file's, or those that a run did not train on."""

import json
from datetime import date
from itertools import chain, islice, zip_longest

from hp_data import DataConfig, Record, read_records
from hp_trainer.app import App
from hp_trainer.data.dataset import read_data
from hp_trainer.data.loader import DataLoader
from hp_trainer.errors import InputError
from hp_trainer.inference.target import Target


def records_to_score(target: Target, data: str | None, settings: DataConfig, app: App) -> list[Record]:
    config, most = target.config, target.config.eval.max_records
    if sources := data or config.data.eval_source:
        addresses = [sources] if isinstance(sources, str) else [source.source for source in sources]
        each = [islice(read_records(address, settings, to_learn=False), most) for address in addresses]
        return list(islice(filter(None, chain.from_iterable(zip_longest(*each))), most))
    if not (target.run and config.data.eval_fraction):
        cause = "the run held no records out" if target.run else f"{target.model} is no run"
        raise InputError(
            f"{cause}, so there is nothing to score.\nGive records that it never saw with --data."
        )
    dataset, listed = read_data(config, date.today(), app).dataset, target.run.path / "held_out.jsonl"
    try:
        before = [json.loads(line)["record"] for line in listed.read_bytes().splitlines()]
    except (OSError, ValueError, KeyError, TypeError):
        before = []
    if before != dataset.eval_records.tolist():
        raise InputError(
            f"the data no longer gives the records in {listed}, so these may have been trained on.\n"
            "Restore the run's data and keys, or give other records with --data."
        )
    return dataset.eval_corpus.read(DataLoader(dataset).held_out(most), settings)
