"""Health checks between a step's backward and its update. All ranks come to one verdict."""

import json
import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from pathlib import Path

import torch
from torch import Tensor

from hp_mesh import MeshContext, local_part
from hp_monitor import StateMonitor, strictly
from hp_parallel import Weights
from hp_trainer.engine import Reported
from hp_trainer.errors import TrainingError
from hp_trainer.feed import Work
from hp_trainer.job import Job
from hp_trainer.output import note
from hp_trainer.run_folder import Progress, write_atomically
from hp_trainer.schedule import Step

RECORD = "abnormal_training_state.json"


class Abnormal(TrainingError):
    """Every rank raises this, and the run ends."""


class RollBack(Exception):
    """Every rank raises this, and goes back to the last checkpoint before the `offending` steps."""

    def __init__(self, offending: list[int]) -> None:
        self.offending = offending


@dataclass(frozen=True)
class Finding:
    step: int
    rank: int
    metric: str
    value: float
    records: list[int]
    parameter: str | None = None


class Guard:
    def __init__(
        self, job: Job, embedding: str, weights: Weights, state: StateMonitor, mesh: MeshContext
    ) -> None:
        self._job, self._settings, self._embedding = job, job.config.monitor, embedding
        self._weights, self._state, self._mesh = weights, state, mesh
        self._rollbacks: list[list[int]] = mesh.on_first_rank(
            lambda: job.folder.noted("rolled_back_over") if self._settings.on_abnormal == "rollback" else []
        )
        self.counts = job.progress
        self.refusal: Exception | None = None  # to raise once the step's metrics are written

    def shared(self) -> dict[str, Tensor]:
        return {"embedding_over": torch.tensor(self._embedding_is_over())}

    def accepts(
        self,
        step: Step,
        work: Work,
        reported: Reported,
        metrics: Mapping[str, float],
        totals: Mapping[str, Tensor],
    ) -> bool:
        """Whether to update."""
        settings, loss, norm = self._settings, metrics["training/total_loss"], metrics["training/grad_norm"]
        finite = math.isfinite(loss) and math.isfinite(norm)
        if any(step.number in steps for steps in self._rollbacks):
            self._count(skipped=True, spikes=0)
            return False
        spikes = (
            self.counts.spikes_in_a_row + 1
            if norm > (settings.global_norm_spike_threshold or math.inf)
            else 0
        )
        spiked = spikes >= settings.global_norm_spike_count_threshold
        if finite and not spiked and not totals["embedding_over"]:
            self._count(skipped=False, spikes=spikes)
            return True
        action = "skip" if settings.on_abnormal == "warn" and not finite else settings.on_abnormal
        offending = list(range(step.number - (spikes if spiked else 1) + 1, step.number + 1))
        saved = self._mesh.on_first_rank(lambda: max(self._job.folder.steps(), default=0))
        tries = self.counts.skipped_in_a_row
        if action == "rollback":
            tries = max(tries // len(offending), sum(steps[-1] > saved for steps in self._rollbacks))
        given_up = action in ("skip", "rollback") and tries >= settings.max_tries
        findings = self._findings(step, work, reported, metrics, finite=finite)
        self._mesh.on_first_rank(lambda: self._record(findings, "stop" if given_up else action))
        said = "\n".join(map(self._described, findings[:4]))
        if action == "stop" or given_up:
            after = f"That is more than monitor.max_tries={settings.max_tries} tries could mend. " * given_up
            fix = "Correct those records, lower optimizer.lr, or set " + (
                "training.precision=fp32." if given_up else "monitor.on_abnormal=skip."
            )
            self.refusal = Abnormal(f"{said}\n{after}The weights were not updated. {fix}")
            return False
        if self._mesh.rank == 0:
            outcome = {
                "warn": "The run goes on",
                "skip": "Its update is skipped",
                "rollback": "The run returns to its last checkpoint",
            }
            note(f"{said}\n{outcome[action]}.")
        if action == "rollback":
            self.refusal = RollBack(offending)
        self._count(skipped=action != "warn", spikes=spikes)
        return action == "warn"

    def _count(self, *, skipped: bool, spikes: int) -> None:
        total, in_a_row = self.counts.skipped + skipped, (self.counts.skipped_in_a_row + 1) * skipped
        self.counts = replace(self.counts, spikes_in_a_row=spikes, skipped=total, skipped_in_a_row=in_a_row)

    def progress(self, step: Step, tokens: int) -> Progress:
        return replace(
            self.counts,
            step=step.number,
            records=step.cursor + step.records,
            tokens=tokens,
            planned_steps=self._job.schedule.total,
        )

    def _embedding_is_over(self) -> bool:
        return self._state.norms.get(self._embedding, 0) > (
            self._settings.embedding_local_norm_threshold or math.inf
        )

    def _findings(
        self, step: Step, work: Work, reported: Reported, metrics: Mapping[str, float], *, finite: bool
    ) -> list[Finding]:
        """Those of the ranks at which the fault shows before any reduction, else one about the whole step."""
        mesh, norms = self._mesh, self._state.norms
        records = sorted({sample.record for batch in work.batches for sample in batch.samples})
        rows = [
            (int(r), float(v))
            for b, own in zip(work.batches, reported.per_row, strict=True)
            for r, v in zip(b.records, own.cpu(), strict=True)
            if r >= 0 and not v.isfinite()
        ]
        own_bad = next((name for name in self._weights.shapes if not math.isfinite(norms.get(name, 0))), None)
        reduced_bad = {
            name
            for name, p in self._weights.trainable.items()
            if p.grad is not None and not local_part(p.grad).isfinite().all()
        }
        anywhere = set().union(*mesh.gather_objects(reduced_bad))
        first = own_bad or next((name for name in self._weights.shapes if name in anywhere), None)
        mine = None
        if rows:
            mine = Finding(
                step.number, mesh.rank, "loss/local_loss", rows[0][1], sorted({r for r, _ in rows}), first
            )
        elif own_bad or (finite and self._embedding_is_over()):
            name = own_bad or self._embedding
            mine = Finding(step.number, mesh.rank, f"grad/local_norm/{name}", norms[name], records, name)
        found = [finding for finding in mesh.gather_objects(mine) if finding]
        # A bad loss spoils the gradients of all ranks that share its micro-batch.
        found = [finding for finding in found if finding.metric == "loss/local_loss"] or found
        return found or [
            Finding(
                step.number, 0, "grad/global_grad_norm", metrics["training/grad_norm"], work.records, first
            )
        ]

    def _origins(self, finding: Finding) -> list[str]:
        return [str(self._job.inputs.dataset.corpus.origin(record)) for record in finding.records]

    def _described(self, finding: Finding) -> str:
        where = "" if "global" in finding.metric else f" on rank {finding.rank}"
        over = ", which is over its threshold" * math.isfinite(finding.value)
        parameter = f"; the first bad parameter is {finding.parameter}" * bool(finding.parameter)
        listed = "; ".join(
            f"record {n} ({origin})"
            for n, origin in list(zip(finding.records, self._origins(finding), strict=True))[:8]
        )
        what = f"{finding.metric} {finding.value:.6g}{over}{parameter}"
        return f"step {finding.step}{where} has {what}.\nIt comes from {listed}."

    def _record(self, findings: list[Finding], action: str) -> None:
        usual = self._job.folder.path / RECORD
        asked = Path(self._settings.abnormal_record_path or usual).expanduser()
        asked = asked if asked.suffix == ".json" else asked / RECORD
        entries = [
            strictly(asdict(f)) | {"origins": self._origins(f), "action": action, "format_version": 1}
            for f in findings
        ]
        files = {asked.with_stem(f"{asked.stem}_rank_{entry['rank']}"): [entry] for entry in entries}
        for file, new in (files | dict.fromkeys((usual, asked), entries)).items():
            try:
                file.parent.mkdir(parents=True, exist_ok=True)
                old = json.loads(file.read_text(encoding="utf-8")) if file.exists() else []
                # A resume meets a step again.
                kept = [entry for entry in old if entry["step"] != findings[0].step]
                write_atomically(file, json.dumps(kept + new, indent=1) + "\n")
            except (OSError, ValueError) as error:
                note(f"{file} could not be written ({error})")
