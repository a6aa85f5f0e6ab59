"""What a row of the scoreboard is given, and what it gives back."""

import json
import random
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from jobs import Check, Run, check_same_job


@dataclass(frozen=True)
class Bench:
    """A row's inputs. `scale` multiplies the records of a step, or of a command's file."""

    data: Path
    model: str
    scratch: Path  # of this row and scale
    kept: Path  # for models that take long to make
    seed: int
    scale: int
    unsloth: str | None

    def steps(self, usual: int) -> int:
        """One large step is long enough, and its warm-up can only count against hp."""
        return usual if self.scale == 1 else 1

    def draw(self, file: str, count: int, wanted: Callable[[Any], bool] = bool) -> list[Any]:
        """Return records that the seed picks from one of the public files."""
        text = (self.data / file).read_text(encoding="utf-8")
        records = map(json.loads, text.splitlines()) if file.endswith(".jsonl") else json.loads(text)
        return random.Random(self.seed).sample(list(filter(wanted, records)), count)

    def write(self, records: Iterable[Any], name: str = "records.json") -> Path:
        (self.scratch / name).write_text(json.dumps(list(records)), encoding="utf-8")
        return self.scratch / name


@dataclass(frozen=True)
class Contest:
    """hp's side and its peers', which run in turns. `check` exits if two did different jobs."""

    ours: Callable[[], Run]
    peers: Mapping[str, Callable[[], Run]]
    check: Check = check_same_job
    in_seconds: bool = False  # whether a run's or a step's time is shown, and not its rate


Row = Callable[[Bench], Contest]
