"""Time and memory: hp-profiler's windows, and the freeing that the config asks for."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from hp_mesh import MeshContext, local_part
from hp_profiler import MemoryConfig, MemoryWindow, Profiler, ProfilerConfig
from hp_trainer.callback import RunCallback, RunState
from hp_trainer.config.schema import Config
from hp_trainer.config.sections.training import Training
from hp_trainer.data.schedule import Step, is_due
from hp_trainer.trainer.engine import empty_cache
from hp_trainer.trainer.module import TrainModule


class Profiling(RunCallback):
    """Make it before the model is laid out, which `memory.start_step=0` includes, and then set `module`."""

    module: TrainModule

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
    def around_step(self, step: Step) -> Iterator[None]:
        self._memory.before_step()
        with self._profiler.step(step.number):
            yield
        self._memory.after_step()

    def on_gradient(self, state: RunState) -> RunState:
        """Tell the memory window which tensors are weights, gradients and optimizer state."""
        module = self.module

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
        return state

    def close(self) -> None:
        self._profiler.close()
        self._memory.close()


class Housekeeping(RunCallback):
    def __init__(self, training: Training, device: torch.device) -> None:
        self._training, self._device = training, device

    def on_update(self, state: RunState) -> RunState:
        if is_due(state.step.number, self._training.gc_steps):
            gc.collect()
        if is_due(state.step.number, self._training.empty_cache_steps):
            empty_cache(self._device)
        return state
