"""The completions of a run's last steps that the report shows."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any

_SHOWN, _LONGEST = 3, 2000
_TAIL_BYTES = 1 << 24


def best_and_worst(folder: Path) -> list[dict[str, Any]]:
    """Return the best and the worst of the last scored completions in rollouts.jsonl, if there is one."""
    lines = []
    with suppress(OSError), (folder / "rollouts.jsonl").open("rb") as file:
        file.seek(max(file.seek(0, 2) - _TAIL_BYTES, 0))
        for text in file:
            with suppress(ValueError, KeyError, TypeError):
                line = json.loads(text)
                found = {"step": int(line["step"]), "record": line["record"], "reward": float(line["reward"])}
                ending = {"finish_reason": line.get("finish_reason")}
                lines.append(found | ending | {"completion": line["text"][:_LONGEST]})
    # A late step may be solved throughout, and so the worst come from several.
    recent = sorted(
        (one for one in lines if one["step"] > lines[-1]["step"] - 5), key=lambda one: -one["reward"]
    )
    best, worst = recent[:_SHOWN], recent[_SHOWN:][-_SHOWN:]
    return [{"kind": kind} | one for kind, some in (("best", best), ("worst", worst)) for one in some]
