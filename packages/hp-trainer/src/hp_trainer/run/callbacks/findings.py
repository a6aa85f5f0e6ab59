"""Tracing an abnormal step to its rank, records and parameter, and keeping a record of that."""

import json
import math
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

from hp_base import note, write_atomically
from hp_data import Dataset
from hp_mesh import local_part
from hp_monitor import as_strict_json
from hp_trainer.folder.files import RunFolder
from hp_trainer.folder.ownership import ABNORMAL_RECORD, is_foreign
from hp_trainer.trainer.module import TrainModule
from hp_trainer.trainer.share import BatchShare


@dataclass(frozen=True)
class Finding:
    """A metric that was abnormal on one rank, and where it came from."""

    step: int
    rank: int
    metric: str
    value: float
    records: list[int]
    parameter: str | None  # the first with a bad gradient
    origins: list[str]  # each record's file and line


def locate(step: int, loss: float, module: TrainModule, dataset: Dataset) -> list[Finding]:
    """Return a finding for each rank that shows the fault before any reduction, else one for the step."""
    assert module.tally
    mesh, parameters, embedding = module.mesh, module.parameters, module.model.embedding_name
    norms, grad_norm = module.tally.local.norms, module.passes[-1].grad_norm
    every = (sample.record for one in module.passes for sample in one.batch)
    origins = {record: str(dataset.origin(record)) for record in every}

    def finding(
        rank: int, metric: str, value: float, records: Iterable[int], parameter: str | None
    ) -> Finding:
        numbers = list(dict.fromkeys(records))
        return Finding(step, rank, metric, value, numbers, parameter, [origins[n] for n in numbers])

    pairs = [
        pair
        for one in module.passes
        for pair in zip(one.batch.micro_batches, one.output.per_row, strict=True)
    ]
    bad_losses = [
        (record, own)
        for batch, losses in pairs
        for record, own in zip(batch.records.tolist(), losses.tolist(), strict=True)
        if record >= 0 and not math.isfinite(own)
    ]
    own_bad = next((name for name in parameters.shapes if not math.isfinite(norms.get(name, 0))), None)
    reduced_bad = {
        name
        for name, p in parameters.trainable.items()
        if p.grad is not None and not local_part(p.grad).isfinite().all()
    }
    anywhere = set().union(*mesh.gather_objects(reduced_bad))
    first = own_bad or next((name for name in parameters.shapes if name in anywhere), None)
    threshold = module.spec.config.monitor.embedding_local_norm_threshold or math.inf
    finite, mine = math.isfinite(loss) and math.isfinite(grad_norm), None
    if bad_losses:
        mine = finding(
            mesh.rank, "loss/local_loss", bad_losses[0][1], sorted(r for r, _ in bad_losses), first
        )
    elif own_bad or (finite and norms.get(embedding, 0) > threshold):
        name, records = own_bad or embedding, sorted(s.record for batch, _ in pairs for s in batch.samples)
        mine = finding(mesh.rank, f"grad/local_norm/{name}", norms[name], records, name)
    found = [one for one in mesh.gather_objects(mine) if one]
    # A bad loss spoils the gradients of all ranks that share its micro-batch.
    found = [one for one in found if one.metric == "loss/local_loss"] or found
    if not found and isinstance(module.passes[-1].batch, BatchShare):
        origins = dict(sorted(one for theirs in mesh.gather_objects(origins) for one in theirs.items()))
    return found or [finding(0, "grad/global_grad_norm", grad_norm, origins, first)]


def describe(finding: Finding) -> str:
    where = "" if "global" in finding.metric else f" on rank {finding.rank}"
    what = f"{finding.metric} {finding.value:.6g}"
    if math.isfinite(finding.value):
        what += ", which is over its threshold"
    if finding.parameter:
        what += f"; the first bad parameter is {finding.parameter}"
    listed = "; ".join(
        f"record {n} ({origin})" for n, origin in zip(finding.records[:8], finding.origins, strict=False)
    )
    return f"step {finding.step}{where} has {what}.\nIt comes from {listed}."


def write_record(findings: Sequence[Finding], action: str, run: RunFolder, also_to: str | None) -> None:
    """Add the findings to the run's record of abnormal steps, and to one for each rank."""
    usual = run.path / ABNORMAL_RECORD
    asked = Path(also_to or usual).expanduser()
    asked = asked if asked.suffix == ".json" else asked / ABNORMAL_RECORD
    entries = [
        as_strict_json(asdict(finding)) | {"action": action, "format_version": 1} for finding in findings
    ]
    files = {asked.with_stem(f"{asked.stem}_rank_{entry['rank']}"): [entry] for entry in entries}
    for file, new in (files | dict.fromkeys((usual, asked), entries)).items():
        try:
            if is_foreign(file, ABNORMAL_RECORD):
                raise FileExistsError("a file that hp did not write has that name")
            file.parent.mkdir(parents=True, exist_ok=True)
            old = json.loads(file.read_text(encoding="utf-8")) if file.exists() else []
            # A resumed run meets a step again.
            kept = [entry for entry in old if entry["step"] != findings[0].step]
            write_atomically(file, json.dumps(kept + new, indent=1) + "\n", run.data_mode)
        except (OSError, ValueError) as error:
            note(f"{file} could not be written ({error})")
