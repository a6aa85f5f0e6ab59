"""Turns a batch size and an accumulation into records a step."""

import math
from typing import Any

from hp_convert.conversion import Conversion
from hp_convert.sources import is_on_this_machine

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
    listed = [source] if isinstance(source := c.value("data.source") or [], str) else source
    addresses = (one["source"] if isinstance(one, dict) else one for one in listed)
    if not c.errors and all(map(is_on_this_machine, addresses)):
        config = _of_first_records(c)
        if tokens := c.lookups.mean_tokens(config):
            return tokens, "as measured on the first records"
        if characters := c.lookups.mean_characters(config):
            return characters / _CHARACTERS_A_TOKEN, f"as estimated from its characters; {correct}"
    return min(_ASSUMED_TOKENS, c.value("data.max_seq_len")), f"which is ASSUMED; {correct}"


def _of_first_records(c: Conversion) -> dict[str, Any]:
    """Return a config that reads only the first training records."""
    most = min(_RECORDS_MEASURED, c.value("data.max_records") or _RECORDS_MEASURED)
    limits = {"max_records": most, "eval_source": None, "eval_fraction": 0}
    return {"model": c.config.get("model"), "data": c.config.get("data", {}) | limits}
