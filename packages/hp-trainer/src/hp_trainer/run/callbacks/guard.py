"""The health check between a step's backward pass and its update. All ranks come to one verdict."""

import math
from collections.abc import Sequence
from dataclasses import replace

import torch

from hp_base import note
from hp_data import Dataset
from hp_trainer.callback import RunCallback, RunState
from hp_trainer.checkpoint.state import Progress
from hp_trainer.errors import AbnormalStep, RollBack
from hp_trainer.folder.files import RunFolder
from hp_trainer.run.callbacks.findings import describe, locate, write_record
from hp_trainer.trainer.loss_scale import OVERFLOWS
from hp_trainer.trainer.module import TrainModule
from hp_trainer.trainer.tally import Sums

_OUTCOMES = {
    "warn": "The run goes on",
    "skip": "Its update is skipped",
    "rollback": "The run returns to its last checkpoint",
}


class Guard(RunCallback):
    """It applies the `monitor` section's thresholds and its `on_abnormal`, and moves the progress on."""

    def __init__(self, module: TrainModule, folder: RunFolder, dataset: Dataset) -> None:
        self._module, self._folder, self._dataset = module, folder, dataset
        self._settings, self._before = module.spec.config.monitor, Progress()
        self._rollbacks: Sequence[list[int]] = module.mesh.on_first_rank(
            lambda: folder.noted("rolled_back_over") if self._settings.on_abnormal == "rollback" else []
        )

    def on_batch(self, state: RunState) -> RunState:
        self._before = state.progress  # A step counts once, however many gradients it has.
        return state

    def on_gradient(self, state: RunState) -> RunState:
        settings, number, last = self._settings, state.step.number, self._module.passes[-1]
        if any(number in steps for steps in self._rollbacks):
            return self._after(state, update=False, spikes=0)
        finite = math.isfinite(state.output.loss) and math.isfinite(last.grad_norm)
        is_spike = last.grad_norm > (settings.global_norm_spike_threshold or math.inf)
        spikes = self._before.spikes_in_a_row + 1 if is_spike else 0
        spiked = spikes >= settings.global_norm_spike_count_threshold
        if finite and not spiked and not Sums.among(last.extra_sums).embedding_over_threshold:
            return self._after(state, update=True, spikes=spikes)
        offending = list(range(number - (spikes if spiked else 1) + 1, number + 1))
        action, error = self._respond(state, offending, finite=finite)
        return replace(self._after(state, update=action == "warn", spikes=spikes), error=error)

    def _respond(
        self, state: RunState, offending: list[int], *, finite: bool
    ) -> tuple[str, AbnormalStep | None]:
        """Choose what to do about an abnormal step, and record and report it."""
        settings, mesh, tries = self._settings, self._module.mesh, self._before.skipped_in_a_row
        action = "skip" if settings.on_abnormal == "warn" and not finite else settings.on_abnormal
        if action == "rollback":
            saved = mesh.on_first_rank(lambda: max(self._folder.steps(), default=0))
            tries = max(tries // len(offending), sum(steps[-1] > saved for steps in self._rollbacks))
        given_up = action in ("skip", "rollback") and tries >= settings.max_tries
        action = "stop" if given_up else action
        findings = locate(state.step.number, state.output.loss, self._module, self._dataset)
        mesh.on_first_rank(
            lambda: write_record(findings, action, self._folder, settings.abnormal_record_path)
        )
        said = "\n".join(map(describe, findings[:4]))
        if action != "stop":
            if mesh.rank == 0:
                note(f"{said}\n{_OUTCOMES[action]}.")
            return action, RollBack(offending) if action == "rollback" else None
        cause, key = "", "monitor.on_abnormal=skip"
        if given_up:
            cause = f"That is more than monitor.max_tries={settings.max_tries} tries could mend. "
            key = "training.precision=fp32"
        fix = f"Correct those records, lower optimizer.lr, or set {key}."
        if not finite and self._module.spec.parallel.compute_dtype == torch.float16:
            fix = f"{OVERFLOWS} Otherwise, correct those records or lower optimizer.lr."
        return action, AbnormalStep(f"{said}\n{cause}The weights were not updated. {fix}")

    def _after(self, state: RunState, *, update: bool, spikes: int) -> RunState:
        progress = replace(
            state.progress,
            step=state.step.number,
            records=state.step.cursor + state.step.records,
            tokens=state.progress.tokens + sum(one.batch.tokens for one in self._module.passes),
            planned_steps=state.step.total,
            stream=state.step.stream,
            skipped=self._before.skipped + int(not update),
            skipped_in_a_row=0 if update else self._before.skipped_in_a_row + 1,
            spikes_in_a_row=spikes,
        )
        return replace(state, update=update, progress=progress)
