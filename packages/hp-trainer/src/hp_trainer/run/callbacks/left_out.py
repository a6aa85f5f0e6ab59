"""What a stream has not trained on, which nobody could count before the run."""

from hp_base import counted, note
from hp_trainer.callback import RunCallback, RunState

_SHOWN = 20
_FATES = {
    "cut": "[was|were] cut to data.max_seq_len={}",
    "dropped": "[was|were] dropped: over data.max_seq_len={}, or with nothing to learn",
    "skipped": "[was|were] skipped",
}


class LeftOut(RunCallback):
    """It logs the counts as `data/FATE_records`. Rank 0 names the first records, and sums up at the end."""

    def __init__(self, limit: int, rank: int) -> None:
        self._limit, self._speaks, self._shown = limit, rank == 0, dict.fromkeys(_FATES, 0)

    def on_step_end(self, state: RunState) -> RunState:
        for one in state.step.left_out if self._speaks else ():
            self._shown[one.fate] += 1
            if self._shown[one.fate] <= (_SHOWN if one.problem else 1):
                problem = one.problem.partition("\n")[0]
                note(f"{self._said(1, one.fate)}: {one.origin}{problem and ': '}{problem}")
        return state.logging({f"data/{fate}_records": count for fate, count in _counts(state).items()})

    def on_run_end(self, state: RunState) -> RunState:
        for fate, count in _counts(state).items() if self._speaks else ():
            if fate in _FATES:
                note(f"in all, {self._said(count, fate)}")
        return state

    def _said(self, count: int, fate: str) -> str:
        return counted(count, "record", _FATES[fate].format(self._limit))


def _counts(state: RunState) -> dict[str, int]:
    return dict((state.progress.stream or {}).get("fates", {}))
