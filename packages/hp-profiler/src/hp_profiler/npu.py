"""Opens torch_npu's profiler. This has never run on an NPU."""

from pathlib import Path
from typing import Any

import torch_npu

from hp_profiler.config import ProfilerConfig


def open_session(config: ProfilerConfig, folder: Path, warmup: int, active: int) -> Any:
    """Return a profiler that warms up for `warmup` steps and then records `active` steps."""
    profiler = torch_npu.profiler
    levels = profiler.ProfilerLevel.Level0, profiler.ProfilerLevel.Level1, profiler.ProfilerLevel.Level2
    return profiler.profile(
        activities=profiler.supported_activities(),
        # Its arguments come in another order than torch's.
        schedule=profiler.schedule(wait=0, warmup=warmup, active=active, repeat=1),
        on_trace_ready=profiler.tensorboard_trace_handler(
            dir_name=str(folder),
            worker_name=folder.name,
            analyse_flag=config.analysis,
            async_mode=config.async_analysis,
        ),
        profile_memory=config.memory,
        with_stack=config.with_stack,
        experimental_config=profiler._ExperimentalConfig(
            profiler_level=levels[config.level], data_simplification=config.data_simplification
        ),
    )
