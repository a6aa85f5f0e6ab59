"""`model_integration`: that the parts of a run agree about the model, shown on the run itself."""

import hashlib
import json
from collections import Counter
from collections.abc import Collection
from dataclasses import asdict, dataclass
from pathlib import Path

from hp_mesh import MeshContext, local_part
from hp_models import Stage
from hp_parallel import Weights
from hp_trainer import checkpoints
from hp_trainer.errors import TrainingError
from hp_trainer.inputs import Inputs
from hp_trainer.optimizer import Optimizer
from hp_trainer.run_folder import write_atomically

_FORMAT_VERSION = 1


@dataclass(frozen=True)
class Finding:
    check: str
    ok: bool
    faults: list[str]


class Integration:
    """Each check is a collective. The report is written after each, and a fault ends the run."""

    def __init__(self, weights: Weights, mesh: MeshContext, report: Path) -> None:
        self._weights, self._mesh, self._report = weights, mesh, report
        self._findings: list[Finding] = []
        self._zero: list[str] = []

    def check_build(self, stage: Stage, optimizer: Optimizer, inputs: Inputs) -> None:
        weights, shapes = self._weights, self._weights.shapes
        owned = self._total(
            {n: sum(p.values.numel() for p in weights.pieces(n)) for n in shapes if weights.owns(n)}
        )
        written = checkpoints.written(weights, optimizer)
        saved = self._total(
            {key: sum(p.values.numel() for p in part.pieces) for key, part in written.items()}
        )
        stepped = Counter(optimizer.names)
        family, dataset = stage.family, inputs.dataset
        too_long = dataset.longest > (family.max_positions or dataset.longest) and not family.extrapolates
        self._conclude(
            {
                "each element has one owner": [
                    name for name in shapes if owned[name] != shapes[name].numel()
                ],
                "each trainable parameter is in the optimizer once": [
                    n for n in weights.trainable if stepped[n] != 1
                ],
                "each trainable parameter and its moments are in the checkpoint": [
                    key
                    for name in shapes
                    for key in checkpoints.keys_of(name, optimizer.moment_names(name))
                    if saved[key] != shapes[name].numel()
                ],
                "the data fits the model": [f"token {dataset.largest_token}"]
                * (dataset.largest_token >= family.vocab_size)
                + [f"{dataset.longest} positions"] * too_long,
            }
        )

    def check_gradients(self) -> None:
        gradients = {n: local_part(p.grad) for n, p in self._weights.trainable.items() if p.grad is not None}
        moved = self._total({name: int(gradient.any()) for name, gradient in gradients.items()})
        self._conclude(
            {
                "each trainable parameter got a finite gradient": [
                    name
                    for name in self._weights.trainable
                    if name not in gradients or not gradients[name].isfinite().all()
                ]
            },
            # No fault: an idle expert has one, and so has LoRA's A at first.
            zero_gradients=[name for name in self._weights.shapes if not moved[name]],
        )

    def check_replicas(self) -> None:
        mine = {
            (name, piece.offsets): hashlib.sha256(piece.values.cpu().contiguous().numpy().tobytes()).digest()
            for name in self._weights.trainable
            for piece in self._weights.pieces(name)
        }
        everyones = self._mesh.gather_objects(mine)
        differing = [
            name
            for (name, at), digest in mine.items()
            if any(o.get((name, at), digest) != digest for o in everyones)
        ]
        self._conclude({"replicas agree after the update": differing})

    def _total(self, mine: dict[str, int]) -> Counter[str]:
        return sum(map(Counter, self._mesh.gather_objects(mine)), Counter[str]())

    def _conclude(self, faults: dict[str, list[str]], zero_gradients: Collection[str] = ()) -> None:
        everyones = self._mesh.gather_objects(faults)
        merged = {check: sorted({name for theirs in everyones for name in theirs[check]}) for check in faults}
        self._findings += [Finding(check, not names, names) for check, names in merged.items()]
        self._zero += zero_gradients
        if self._mesh.rank == 0:
            report = {
                "format_version": _FORMAT_VERSION,
                "ok": all(finding.ok for finding in self._findings),
                "parameters": len(self._weights.shapes),
                "checks": [asdict(finding) for finding in self._findings],
                "zero_gradients": self._zero,
            }
            write_atomically(self._report, json.dumps(report, indent=1) + "\n")
            print(
                *(
                    f"model integration: {check}: {'no' if names else 'yes'}"
                    for check, names in merged.items()
                ),
                sep="\n",
            )
        for check, names in merged.items():
            if names:
                raise TrainingError(
                    f"it does not hold that {check}: {names[0]}.\n{self._report} lists all {len(names)}."
                )
