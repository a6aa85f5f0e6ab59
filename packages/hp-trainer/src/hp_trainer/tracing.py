"""hp-profiler's windows, as the config asks for them."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor

from hp_mesh import MeshContext, local_part
from hp_parallel import Weights
from hp_profiler import MemoryConfig, MemoryWindow, Profiler, ProfilerConfig
from hp_trainer.job import Job
from hp_trainer.optimizer import Optimizer


class Tracing:
    """Make it before the model is built, which `memory.start_step=0` includes."""

    def __init__(self, job: Job, mesh: MeshContext) -> None:
        profiler, memory, folder, kind = (
            job.config.profiler,
            job.config.memory,
            job.folder.path,
            mesh.device.type,
        )
        self._stage, analysis = job.stage, profiler.analysis
        settings: dict[str, Any] = profiler.model_dump(exclude={"enable", "analysis"}) | (
            {} if profiler.enable else {"rank_ids": ()}
        )
        window = ProfilerConfig(**settings, analysis=analysis.enable, async_analysis=analysis.async_mode)
        self._profiler = Profiler(window, folder / "profile", device=kind, rank=mesh.rank)
        settings = memory.model_dump(exclude={"enable", "save_path"}) | (
            {} if memory.enable else {"dump_ranks": ()}
        )
        self._memory = MemoryWindow(
            MemoryConfig(**settings), memory.save_path or folder / "memory", device=kind, rank=mesh.rank
        )

    @contextmanager
    def step(self, number: int) -> Iterator[None]:
        self._memory.before_step()
        with self._profiler.step(number):
            yield
        self._memory.after_step()

    def after_backward(self, weights: Weights, optimizer: Optimizer) -> None:
        def kinds() -> dict[str, list[Tensor]]:
            trained = weights.trainable.values()
            return {
                "weights": [local_part(parameter) for parameter in (*trained, *self._stage.parameters())],
                "gradients": [
                    local_part(parameter.grad) for parameter in trained if parameter.grad is not None
                ],
                "optimizer": [moment for moments in optimizer.moments.values() for moment in moments],
            }

        self._memory.after_backward(kinds)

    def close(self) -> None:
        self._profiler.close()
        self._memory.close()
