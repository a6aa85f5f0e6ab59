"""`model_integration`: checks, on the run itself, that its parts agree about the model."""

import hashlib
import json
from collections import Counter
from collections.abc import Collection
from dataclasses import asdict, dataclass
from pathlib import Path

from hp_base import TrainingError, write_atomically
from hp_mesh import local_part
from hp_trainer.callback import RunCallback, RunState
from hp_trainer.checkpoint import packed_moments, tensors
from hp_trainer.trainer.module import TrainModule

_FORMAT_VERSION = 1


@dataclass(frozen=True)
class Check:
    """One invariant, and the names of what breaks it."""

    check: str
    ok: bool
    faults: list[str]


class Invariants(RunCallback):
    """Each check is a collective. The report is written after each, and a fault ends the run."""

    def __init__(self, module: TrainModule, report: Path) -> None:
        self._module, self._parameters, self._mesh = module, module.parameters, module.mesh
        self._report, self._due = report, module.spec.config.model_integration.mode == "runtime"
        self._checks: list[Check] = []
        self._zero: list[str] = []

    def on_gradient(self, state: RunState) -> RunState:
        if self._due:
            self.check_gradients()
        return state

    def on_update(self, state: RunState) -> RunState:
        if self._due:  # Only the first update is checked.
            self._due = False
            self.check_replicas()
        return state

    def check_build(self) -> None:
        """Check that the layout, the optimizer and the checkpoint each cover every element once."""
        parameters, shapes, optimizer = self._parameters, self._parameters.shapes, self._module.optimizer
        owned = self._total(
            {n: sum(p.values.numel() for p in parameters.pieces(n)) for n in shapes if parameters.owns(n)}
        )
        written = tensors.owned_shards(parameters, optimizer)
        saved = self._total(
            {key: sum(p.values.numel() for p in part.shards) for key, part in written.items()}
        )
        packed = packed_moments.saved_shards(saved)
        stepped = Counter(
            n for group in self._module.spec.groups for n in group.names if n in optimizer.moments
        )
        self._conclude(
            {
                "each element has one owner": [
                    name for name in shapes if owned[name] != shapes[name].numel()
                ],
                "each trainable parameter is in the optimizer once": [
                    n for n in parameters.trainable if stepped[n] != 1
                ],
                "each trainable parameter and its moments are in the checkpoint": [
                    key
                    for name in shapes
                    for key in tensors.keys_of(name, optimizer.moment_names(name))
                    if saved[key] != shapes[name].numel()
                ]
                + [
                    name
                    for name in shapes
                    if not (
                        optimizer.moment_names(name)
                        or packed_moments.covers(packed.get(name, ()), shapes[name])
                    )
                ],
            }
        )

    def check_gradients(self) -> None:
        gradients = {
            n: local_part(p.grad) for n, p in self._parameters.trainable.items() if p.grad is not None
        }
        moved = self._total({name: int(gradient.any()) for name, gradient in gradients.items()})
        self._conclude(
            {
                "each trainable parameter got a finite gradient": [
                    name for name, gradient in gradients.items() if not gradient.isfinite().all()
                ]
            },
            # A zero gradient is no fault: an idle expert has one, and so has LoRA's A at first.
            zero_gradients=[name for name in self._parameters.shapes if not moved[name]],
        )

    def check_replicas(self) -> None:
        mine = {
            (name, shard.offsets): hashlib.sha256(
                shard.values.cpu().float().contiguous().numpy().tobytes()
            ).digest()
            for name in self._parameters.trainable
            for shard in self._parameters.pieces(name)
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
        self._checks += [Check(check, not names, names) for check, names in merged.items()]
        self._zero += zero_gradients
        if self._mesh.rank == 0:
            report = {
                "format_version": _FORMAT_VERSION,
                "ok": all(one.ok for one in self._checks),
                "parameters": len(self._parameters.shapes),
                "checks": [asdict(one) for one in self._checks],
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
