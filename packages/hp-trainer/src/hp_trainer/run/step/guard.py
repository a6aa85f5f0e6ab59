"""The health check between a step's backward pass and its update. All ranks come to one verdict."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch

from hp_base import TrainingError, note
from hp_data import Corpus
from hp_trainer.checkpoint.state import Progress
from hp_trainer.data.schedule import Step
from hp_trainer.run.folder.files import RunFolder
from hp_trainer.run.step.findings import describe, locate, write_record
from hp_trainer.run.step.stats import StepStats
from hp_trainer.trainer.loss_scale import OVERFLOWS
from hp_trainer.trainer.module import TrainModule

_OUTCOMES = {
    "warn": "The run goes on",
    "skip": "Its update is skipped",
    "rollback": "The run returns to its last checkpoint",
}


class AbnormalStep(TrainingError):
    """Every rank raises this, and the run ends."""


class RollBack(Exception):
    """Every rank raises this, and goes back to the last checkpoint before the `offending` steps."""

    def __init__(self, offending: list[int]) -> None:
        self.offending = offending


@dataclass(frozen=True)
class Verdict:
    update: bool
    progress: Progress  # after this step
    error: AbnormalStep | RollBack | None = None  # to be raised once the step's metrics are written


class Guard:
    """It applies the `monitor` section's thresholds and its `on_abnormal`."""

    def __init__(self, module: TrainModule, folder: RunFolder, corpus: Corpus) -> None:
        self._module, self._folder, self._corpus = module, folder, corpus
        self._settings = module.spec.config.monitor
        self._rollbacks: Sequence[list[int]] = module.mesh.on_first_rank(
            lambda: folder.noted("rolled_back_over") if self._settings.on_abnormal == "rollback" else []
        )

    def judge(self, step: Step, stats: StepStats, before: Progress) -> Verdict:
        """Decide whether to update, and record and report an abnormal step."""
        settings, mesh = self._settings, self._module.mesh
        if any(step.number in steps for steps in self._rollbacks):
            return Verdict(False, _after(before, step, stats, skipped=True, spikes=0))
        finite = math.isfinite(stats.loss) and math.isfinite(stats.grad_norm)
        is_spike = stats.grad_norm > (settings.global_norm_spike_threshold or math.inf)
        spikes = before.spikes_in_a_row + 1 if is_spike else 0
        spiked = spikes >= settings.global_norm_spike_count_threshold
        if finite and not spiked and not stats.embedding_over_threshold:
            return Verdict(True, _after(before, step, stats, skipped=False, spikes=spikes))

        action = "skip" if settings.on_abnormal == "warn" and not finite else settings.on_abnormal
        offending = list(range(step.number - (spikes if spiked else 1) + 1, step.number + 1))
        saved, tries = (
            mesh.on_first_rank(lambda: max(self._folder.steps(), default=0)),
            before.skipped_in_a_row,
        )
        if action == "rollback":
            tries = max(tries // len(offending), sum(steps[-1] > saved for steps in self._rollbacks))
        given_up = action in ("skip", "rollback") and tries >= settings.max_tries
        action = "stop" if given_up else action
        findings = locate(step.number, stats, self._module, self._corpus)
        mesh.on_first_rank(
            lambda: write_record(findings, action, self._folder, settings.abnormal_record_path)
        )
        said = "\n".join(map(describe, findings[:4]))
        after = _after(before, step, stats, skipped=action != "warn", spikes=spikes)
        if action == "stop":
            cause, key = "", "monitor.on_abnormal=skip"
            if given_up:
                cause = f"That is more than monitor.max_tries={settings.max_tries} tries could mend. "
                key = "training.precision=fp32"
            fix = f"Correct those records, lower optimizer.lr, or set {key}."
            if not finite and self._module.spec.parallel.compute_dtype == torch.float16:
                fix = f"{OVERFLOWS} Otherwise, correct those records or lower optimizer.lr."
            return Verdict(False, after, AbnormalStep(f"{said}\n{cause}The weights were not updated. {fix}"))
        if mesh.rank == 0:
            note(f"{said}\n{_OUTCOMES[action]}.")
        return Verdict(action == "warn", after, RollBack(offending) if action == "rollback" else None)


def _after(before: Progress, step: Step, stats: StepStats, *, skipped: bool, spikes: int) -> Progress:
    return replace(
        before,
        step=step.number,
        records=step.cursor + step.records,
        tokens=before.tokens + sum(one.batch.tokens for one in stats.passes),
        skipped=before.skipped + int(skipped),
        skipped_in_a_row=before.skipped_in_a_row + 1 if skipped else 0,
        spikes_in_a_row=spikes,
    )
