"""The data sets and rewards of open-r1's recipes, which add to TRL's keys."""

from dataclasses import replace
from typing import Any

from pydantic import BaseModel, Field

from hp_convert import trl
from hp_convert.conversion import Conversion
from hp_convert.sources import DataSet, as_loaded

_MIXTURE = "dataset_mixture.datasets"


class _Entry(BaseModel, extra="forbid"):
    """One data set of a mixture. Its weight is the share of its own records that is kept."""

    id: str
    config: str | None = None
    split: str = "train"
    columns: list[str] | None = None
    weight: float | None = Field(None, gt=0, le=1)


def apply_rules(c: Conversion) -> None:
    mixture = [
        replace(one, sample=_percent(entry.weight), also_reads=entry.columns or ())
        for entry in c.get(_MIXTURE, list[_Entry]) or ()
        for one in as_loaded(c.lookups, entry.id, subset=entry.config, split=entry.split)
    ]
    name, training, held_out = (_MIXTURE, mixture, []) if mixture else trl.data_sets(c)
    if c.method == "grpo" and training:
        columns = _prompt_columns(c, training[0])
        training, held_out = (
            [replace(one, columns=columns) for one in sets] for sets in (training, held_out)
        )
        _reward_settings(c)
    elif c.method == "sft":
        c.skip("open-r1 gives it to its benchmarks, and does not fine-tune with it.", "system_prompt")
    trl.set_data(c, name, training, held_out)
    trl.set_the_rest(c)


def _percent(share: float | None) -> str | None:
    return None if share in (None, 1) else f"{100 * (share or 0):.10f}".rstrip("0").rstrip(".") + "%"


def _prompt_columns(c: Conversion, source: DataSet) -> dict[str, Any]:
    """open-r1 makes a user's turn of one column, and judges answers against `solution`."""
    columns: dict[str, Any] = {}
    prompt = c.get("dataset_prompt_column", str) or ("prompt" if "prompt" in source.names else None)
    c.skip("It is in data.columns.", "dataset_prompt_column")
    rewards = c.names("reward_funcs")
    if any(c.table.lists["rewards"].get(name) not in (None, "number_match") for name in rewards):
        # Its own functions take completions as turns, which they get where the prompt is a turn.
        columns["user"] = {"role": "user", "content": f"{{{prompt or 'prompt'}}}"}
    elif prompt:
        columns["user"] = prompt
    if "accuracy" in rewards and (not source.names or "solution" in source.names):
        columns["assistant"] = "solution"
    return columns


def _reward_settings(c: Conversion) -> None:
    """hp calls a function with its defaults, so any other setting of one needs a function around it."""
    for key, (default, rewards) in c.table.lists["reward_settings"].items():
        if c.raw(key) not in (None, default) and (users := set(rewards.split()) & {*c.names("reward_funcs")}):
            c.refuse(
                key,
                f"hp passes no settings to the reward {min(users)}.\nCall it with that setting from a "
                "function of your own, and name that in reward_funcs as module.function.",
            )
