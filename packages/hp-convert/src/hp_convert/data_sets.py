"""Turns the tools' descriptions of data sets into `data.source` and the records that are held out."""

from collections.abc import Sequence
from dataclasses import replace

from hp_convert.columns import set_columns
from hp_convert.conversion import Conversion
from hp_convert.sources import DataSet


def set_sources(
    c: Conversion, name: str, training: list[DataSet], held_out: list[DataSet], eval_name: str
) -> None:
    """Set the sources and their columns. `name` and `eval_name` are the tool's keys for the two lists."""
    if not training:
        if not c.errors:
            c.refuse(name, "the file names no data set.\nAdd one.")
        return
    for key, origin, sets in (("data.source", name, training), ("data.eval_source", eval_name, held_out)):
        listed = [
            {"source": one.address, "weight": one.weight} if one.weight else one.address for one in sets
        ]
        if sets:
            c.set(key, listed if len(sets) > 1 else sets[0].address, origin)
    for one in (*training, *held_out):
        if one.is_local and not one.is_here and "*" not in one.place:
            c.note(f"{one.place} is not on this machine. Put it there, or correct its path.", name)
        elif not one.is_local and not one.place.startswith("hf://") and "?" in one.address:
            c.refuse(name, f"hp reads no split or slice of the URL {one.place}.\nDownload it first.")
    if not held_out:
        _hold_out(c, training)
    set_columns(c, name, [*training, *held_out])


def interleaved(
    c: Conversion, sets: list[DataSet], name: str, strategy: str, *, until_all: bool
) -> list[DataSet]:
    """Return the sources with the weights in `name`, and make the epochs as long as the tool's.

    The tool's epoch ends when the first source runs out, or with `until_all` the last.
    """
    try:
        weights = [float(share) for share in c.names(name)] or [1.0] * len(sets)
        weighted = [replace(one, weight=share) for one, share in zip(sets, weights, strict=True)]
        shares = [sum(weights) / weight for weight in weights]
    except (ValueError, ZeroDivisionError):
        c.refuse(name, "each data set needs one number above 0.\nCorrect it.")
        return sets
    c.skip("They are in the sources' weights, and in the run's length.", name, strategy)
    if (c.get("max_steps", int) or 0) > 0:
        return weighted
    if counts := _record_counts(c, sets):
        draws = (max if until_all else min)(
            count * share for count, share in zip(counts, shares, strict=True)
        )
        c.epoch_scale = draws / sum(counts)
        c.note(
            f"An epoch had about {draws:,.0f} draws, and one of hp's has {sum(counts):,}.", "num_train_epochs"
        )
    else:
        c.refuse(
            strategy,
            "an epoch of interleaved data sets follows from their sizes, and hp counts only those on this "
            "machine.\nGive the run's length as max_steps.",
        )
    return weighted


def _record_counts(c: Conversion, sets: Sequence[DataSet]) -> list[int] | None:
    """Return how many records each source gives, if all can be read on this machine."""
    limit = c.value("data.max_records")
    counts = [sum(1 for _ in one.rows(limit if isinstance(limit, int) else None)) for one in sets]
    return counts if all(counts) else None


def _hold_out(c: Conversion, training: list[DataSet]) -> None:
    """Hold out `val_size`, which is a share or a number of records."""
    if not (size := c.get("val_size", float)):
        return
    if size >= 1:
        total = sum(_record_counts(c, training) or ())
        if size >= total:
            cause = (
                f"the data has only {total:,} records"
                if total
                else "hp holds out a share, and cannot count the records of data that is not on this machine"
            )
            c.refuse("val_size", f"{cause}.\nGive a share, such as 0.05.")
            return
        c.note(f"data.eval_fraction is {size:,.0f} of the {total:,} records.", "val_size")
        size /= total
    c.set("data.eval_fraction", size, "val_size")
    c.note(
        "hp draws the held-out records with its own seed, and keeps those of one prompt together.", "val_size"
    )
