"""Reads a `Result`'s scores, history and verdict from the folder, so a finished run has them too."""

from dataclasses import replace

from hp_mesh import MeshContext
from hp_monitor import read_metrics, read_verdict
from hp_trainer.events import Result
from hp_trainer.folder.files import RunFolder


def with_findings(result: Result, mesh: MeshContext) -> Result:
    """Return the result with what rank 0 has logged and scored. Every rank calls this."""
    return mesh.on_first_rank(lambda: _read(result, RunFolder(result.output_dir)))


def _read(result: Result, folder: RunFolder) -> Result:
    logged = read_metrics(folder.metrics) if folder.metrics.is_file() else {}
    result = replace(result, history=[{"step": step, **metrics} for step, metrics in logged.items()])
    if not (verdict := read_verdict(folder.path)):
        return result
    step = folder.exported_step() if result.model_dir else result.step
    found = verdict.scores["scores"] if verdict.scores and verdict.scores["step"] == step else {}
    scores = {name: one["value"] for name, one in found.items() if one["value"] is not None}
    return replace(result, scores=scores, verdict=str(verdict))
