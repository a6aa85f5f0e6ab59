"""Turns a batch size and an accumulation into records a step."""

import math
from contextlib import suppress
from datetime import date
from statistics import fmean

from hp_base import InputError
from hp_trainer.config.reading import validate
from hp_trainer.config.schema import Config
from hp_trainer.convert.conversion import Conversion
from hp_trainer.convert.data_sets import addresses
from hp_trainer.convert.output import nested
from hp_trainer.convert.sources import is_on_this_machine
from hp_trainer.errors import as_input_errors
from hp_trainer.trainer.model.extensions import Extensions

_RECORDS_MEASURED = 1000
_ASSUMED_TOKENS = 512
_CHARACTERS_A_TOKEN = 4


def set_global_batch(c: Conversion) -> None:
    names = ["per_device_train_batch_size", "gradient_accumulation_steps"]
    rows = (c.get(names[0], int) or 1) * (c.get(names[1], int) or 1)
    if c.has("batch_size") and not c.has(names[1]):
        names, rows = [names[0], "batch_size"], c.get("batch_size", int) or rows
    c.note(
        "training.global_batch_size is for one device. If you trained on N data-parallel devices, "
        "multiply it by N; it then holds on any number of them.",
        *names,
    )
    if c.method == "grpo":
        rows = _prompts(c, rows)
    elif packing := [name for name in ("packing", "neat_packing") if c.get(name, bool) and c.method == "sft"]:
        names += packing
        rows = _by_tokens(c, rows, packing)
    c.set("training.global_batch_size", rows, *names)


def _prompts(c: Conversion, completions: int) -> int:
    """Return the prompts of a step on the fewest devices that hold whole groups, as the tool demands."""
    group = max(1, int(float(c.value("grpo.group_size") or 8)))
    c.note("hp's batch counts prompts, and the tool's counts completions.")
    if (devices := group // math.gcd(completions, group)) > 1:
        c.note(
            f"Groups of {group} need a multiple of {devices} devices at this batch size, so "
            f"training.global_batch_size is for {devices}, and not for one."
        )
    return completions * devices // group


def _by_tokens(c: Conversion, rows: int, names: list[str]) -> int:
    row = c.value("data.max_seq_len")
    if not isinstance(row, int):
        c.refuse(names[0], "packed rows need a length.\nGive the longest sequence's tokens.")
        return rows
    mean, how = _tokens_a_record(c)
    c.note(
        f"{c.table.name}'s batch counts packed rows, and hp's counts records. A step had up to "
        f"{rows} x {row:,} tokens, so training.global_batch_size is {rows * row:,} over the {mean:,.0f} "
        f"tokens of a record, {how}. hp always packs, and its packed records cannot see each other.",
        *names,
    )
    return max(1, round(rows * row / mean))


def _tokens_a_record(c: Conversion) -> tuple[float, str]:
    """Return the mean length of a record, and how it is known. No data set is downloaded for it."""
    correct = "`data` prints the tokens and the records, by which you can correct it"
    if not c.errors and all(map(is_on_this_machine, addresses(c))):
        with suppress(InputError), as_input_errors():
            return _mean_tokens(_of_first_records(c)), "as measured on the first records"
        with suppress(InputError), as_input_errors():
            if characters := _mean_characters(_of_first_records(c), addresses(c)):
                return characters / _CHARACTERS_A_TOKEN, f"as estimated from its characters; {correct}"
    return min(_ASSUMED_TOKENS, c.value("data.max_seq_len")), f"which is ASSUMED; {correct}"


def _of_first_records(c: Conversion) -> Config:
    """Return a config that reads only the first training records."""
    limits = {
        "data.max_records": min(_RECORDS_MEASURED, c.value("data.max_records") or _RECORDS_MEASURED),
        "data.eval_source": None,
        "data.eval_fraction": 0,
    }
    return validate(
        {key: part for key, part in nested(c).items() if key in ("model", "data")}, limits.items()
    )


def _mean_tokens(config: Config) -> float:
    from hp_trainer.data.dataset import read_data

    data = read_data(config, date.today(), Extensions()).dataset
    return float(data.corpus.records["tokens"][data.records].mean())


def _mean_characters(config: Config, sources: list[str]) -> float:
    from hp_data import DataConfig, read_records

    settings = DataConfig(**config.data.about_reading)
    records = (one for address in sources for one in read_records(address, settings, to_learn=False))
    sizes = [len(one.text or "".join(turn.content for turn in one.messages)) for one in records]
    return fmean(sizes or [0])
