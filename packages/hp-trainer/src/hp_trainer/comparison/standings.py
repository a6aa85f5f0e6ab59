"""The one table of several runs, with its winner and whether the lead is clear."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from hp_base import note, say
from hp_base.yaml_text import as_one_line
from hp_eval import Line, aligned, paired, summarize
from hp_monitor import CHANCE, Comparison, sign_test, sign_test_in_words, write_report

_METRICS_SHOWN, _WIDEST_SETTING = 3, 40


@dataclass(frozen=True)
class Entry:
    """A run at one step. `metrics` are logged ones, such as the loss, beside its answers' scores."""

    path: Path
    settings: Mapping[str, Any]
    step: int | None
    lines: Sequence[Line] = ()
    base: Sequence[Line] = ()
    metrics: Mapping[str, float] = field(default_factory=dict)
    remark: str = ""

    @property
    def scores(self) -> dict[str, Any]:
        logged = {name: {"value": value} for name, value in self.metrics.items()}
        return logged | (summarize(self.lines, self.base) if self.lines else {})


@dataclass(frozen=True)
class Lead:
    """How many records the winner answers better and worse than a rival."""

    rival: Path
    better: int
    worse: int

    @classmethod
    def of(
        cls, own: Sequence[Line], other: Sequence[Line], rival: Path, signs: Mapping[str, int]
    ) -> "Lead | None":
        """Return None unless the two have answered the same questions, and were scored alike."""
        asked = [
            [(one["prompt"], one["reference"], list(one["scores"])) for one in some] for some in (own, other)
        ]
        better, worse = paired(own, other, signs) if own and asked[0] == asked[1] else (None, None)
        return None if better is None or worse is None else cls(rival, better, worse)

    @property
    def chance(self) -> float:
        return sign_test(self.better, self.worse)

    @property
    def is_clear(self) -> bool:
        return self.better > self.worse and self.chance < CHANCE


@dataclass(frozen=True)
class Standings:
    """The `entries` are in order, the winner first. `leads` has None for a rival that cannot be tested."""

    entries: Sequence[Entry]
    metric: str
    measured_on: str
    leads: Sequence[Lead | None]

    @property
    def is_clear(self) -> bool:
        return bool(self.leads) and all(lead and lead.is_clear for lead in self.leads)

    def show(self, report: Path, *, as_json: bool, further: str = "") -> dict[str, Any]:
        """Write the report and print the table, unless JSON is wanted. Return what `--json` prints."""
        scores = [entry.scores for entry in self.entries]
        rows, verdict = self._rows(scores), self._verdict()
        runs = [entry.path for entry in self.entries if (entry.path / "metrics.jsonl").is_file()]
        try:
            write_report(runs, report, Comparison(verdict, self.measured_on, rows, self.is_clear))
            further += f"The report is {report}."
        except (OSError, ValueError) as error:
            note(f"the report could not be written ({error})")
        if not as_json:
            say(f"\n{self.measured_on}:\n{aligned(rows)}\n\n{further}\n{' '.join(verdict)}")
        listed = [
            {"path": str(one.path), "settings": dict(one.settings), "step": one.step, "scores": own}
            for one, own in zip(self.entries, scores, strict=True)
        ]
        return {
            "runs": listed,
            "best": str(self.entries[0].path),
            "clear": self.is_clear,
            "metric": self.metric,
        }

    def _rows(self, scores: Sequence[Mapping[str, Any]]) -> list[list[str]]:
        names = list(dict.fromkeys([self.metric, *scores[0]]))[:_METRICS_SHOWN]
        keys = list(self.entries[0].settings)
        rows = [["run", names[0], *keys, "step", *names[1:], ""]]
        for entry, own in zip(self.entries, scores, strict=True):
            settings = (_shortened(as_one_line(entry.settings.get(key))) for key in keys)
            first, *cells = (_cell(own.get(name, {})) for name in names)
            rows.append(
                [self._name(entry.path), first, *settings, str(entry.step or "-"), *cells, entry.remark]
            )
        return rows

    def _name(self, path: Path) -> str:
        names = [entry.path.name for entry in self.entries]
        return path.name if len(set(names)) == len(names) and all(names) else str(path)

    def _verdict(self) -> tuple[str, str]:
        winner = self._name(self.entries[0].path)
        if not self.leads or None in self.leads:
            return (
                "No clear winner.",
                f"{winner} has the best {self.metric}, but no paired test was possible.",
            )
        closest = max(filter(None, self.leads), key=lambda lead: (not lead.is_clear, lead.chance))
        against = (
            f"Against {self._name(closest.rival)}, it answers {closest.better:,} better and "
            f"{closest.worse:,} worse ({sign_test_in_words(closest.better, closest.worse)})."
        )
        if self.is_clear:
            return f"The winner is {winner}.", against
        return "No clear winner.", f"{winner} is first by {self.metric}. {against}"


def _cell(found: Mapping[str, Any]) -> str:
    if found.get("value") is None:
        return "-"
    return f"{found['value']:.3f}" + (
        f" ({found['low']:.2f} to {found['high']:.2f})" if "low" in found else ""
    )


def _shortened(text: str) -> str:
    return text if len(text) <= _WIDEST_SETTING else f"...{text[3 - _WIDEST_SETTING :]}"
