"""hp-profiler's trace and memory windows, as the config asks for them."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from torch import Tensor

from hp_mesh import MeshContext, local_part
from hp_profiler import MemoryConfig, MemoryWindow, Profiler, ProfilerConfig
from hp_trainer.config.schema import Config
from hp_trainer.trainer.module import TrainModule


class Profiling:
    """Make it before the model is laid out, which `memory.start_step=0` includes."""

    def __init__(self, config: Config, run_folder: Path, mesh: MeshContext) -> None:
        profiler, memory, kind = config.profiler, config.memory, mesh.device.type
        settings: dict[str, Any] = profiler.model_dump(exclude={"enable", "analysis"})
        if not profiler.enable:
            settings["rank_ids"] = ()
        window = ProfilerConfig(
            **settings, analysis=profiler.analysis.enable, async_analysis=profiler.analysis.async_mode
        )
        self._profiler = Profiler(window, run_folder / "profile", device=kind, rank=mesh.rank)
        settings = memory.model_dump(exclude={"enable", "save_path"})
        if not memory.enable:
            settings["dump_ranks"] = ()
        self._memory = MemoryWindow(
            MemoryConfig(**settings), memory.save_path or run_folder / "memory", device=kind, rank=mesh.rank
        )

    @contextmanager
    def step(self, number: int) -> Iterator[None]:
        self._memory.before_step()
        with self._profiler.step(number):
            yield
        self._memory.after_step()

    def after_backward(self, module: TrainModule) -> None:
        """Tell the memory window which tensors are weights, gradients and optimizer state."""

        def kinds() -> dict[str, list[Tensor]]:
            trained = module.parameters.trainable.values()
            return {
                "weights": [local_part(parameter) for parameter in (*trained, *module.model.parameters())],
                "gradients": [
                    local_part(parameter.grad) for parameter in trained if parameter.grad is not None
                ],
                "optimizer": [moment for moments in module.optimizer.moments.values() for moment in moments],
            }

        self._memory.after_backward(kinds)

    def close(self) -> None:
        self._profiler.close()
        self._memory.close()
