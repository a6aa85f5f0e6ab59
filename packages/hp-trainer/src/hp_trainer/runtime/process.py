"""Settings of the whole process. Each is put back afterwards, for a caller that goes on."""

import gc
import logging
import os
import sys
import warnings
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from typing import Any

from hp_trainer.config.sections.training import Training

_QUIET_ENVIRONMENT = {
    "PYTHONWARNINGS": "ignore",
    "TORCH_CPP_LOG_LEVEL": "ERROR",
    "TRANSFORMERS_VERBOSITY": "error",
    "HF_HUB_VERBOSITY": "error",
    "HF_HUB_DISABLE_PROGRESS_BARS": "1",
}
_DETERMINISTIC_ENVIRONMENT = {"CUBLAS_WORKSPACE_CONFIG": ":4096:8", "HCCL_DETERMINISTIC": "true"}


@contextmanager
def environment(variables: Mapping[str, str]) -> Iterator[None]:
    """Set environment variables for a while."""
    before = {name: os.environ.get(name) for name in variables}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value


@contextmanager
def quiet_libraries() -> Iterator[None]:
    """Hide a few warnings that mean nothing here, and with DISABLE_WARNINGS=1 all of other libraries."""

    def is_not_about_constants(record: logging.LogRecord) -> bool:
        return "register_constant()" not in str(record.msg)

    with ExitStack() as restore:
        # transformers imports torchao wherever it is installed, and torch warns about that import.
        (logger := logging.getLogger("torch.utils._pytree")).addFilter(is_not_about_constants)
        restore.callback(logger.removeFilter, is_not_about_constants)
        restore.enter_context(_ignoring("torch.distributed is (disabled|unavailable)"))
        restore.enter_context(_ignoring("Attempting to run cuBLAS, but there was no current CUDA context"))
        restore.enter_context(_ignoring("IProgress not found"))  # hp's bars need no ipywidgets.
        if os.environ.get("DISABLE_WARNINGS", "").lower() not in ("", "0", "false", "no"):
            restore.enter_context(_ignoring(".*"))
            restore.callback(logging.disable, logging.root.manager.disable)
            logging.disable(logging.WARNING)
            restore.enter_context(environment(_QUIET_ENVIRONMENT))
        yield


@contextmanager
def _ignoring(message: str) -> Iterator[None]:
    """Ignore some warnings. `catch_warnings` would also drop the filters that imports add meanwhile."""
    nested = any(entry[1] and entry[1].pattern == message for entry in warnings.filters)
    warnings.filterwarnings("ignore", message)
    entry = warnings.filters[0]
    try:
        yield
    finally:
        if not nested:
            with suppress(ValueError):
                warnings.filters.remove(entry)  # type: ignore[attr-defined]


@contextmanager
def exact_arithmetic(training: Training) -> Iterator[None]:
    """Keep fp32 in fp32, and use deterministic algorithms under `training.enable_full_determinism`."""
    import torch

    with ExitStack() as restore:
        # By default cuDNN rounds a convolution's inputs to TF32, which moves a tower's gradients by 1e-3.
        cudnn: Any = torch.backends.cudnn
        for kind in (cudnn.conv, cudnn.rnn):
            restore.callback(setattr, kind, "fp32_precision", kind.fp32_precision)
        # Parts of torch still read the older switch, and raise unless it agrees with the newer ones.
        restore.callback(setattr, cudnn, "allow_tf32", cudnn.conv.fp32_precision == "tf32")
        cudnn.allow_tf32 = False
        if training.enable_full_determinism:
            unset = {name: v for name, v in _DETERMINISTIC_ENVIRONMENT.items() if name not in os.environ}
            restore.enter_context(environment(unset))
            restore.callback(
                torch.use_deterministic_algorithms,
                torch.are_deterministic_algorithms_enabled(),
                warn_only=torch.is_deterministic_algorithms_warn_only_enabled(),
            )
            torch.use_deterministic_algorithms(True)
        yield


def allocator_defaults() -> AbstractContextManager[None]:
    """Let CUDA's allocator grow its segments, since `auto` fills the memory with tensors of changing sizes.

    It reads the variable once, so this is for a process that has not used CUDA. A user's own setting holds.
    """
    asked = {"PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF"} & os.environ.keys()
    own = {"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"}
    return environment(own if sys.platform == "linux" and not asked else {})


@contextmanager
def collecting_garbage_in_step(training: Training) -> Iterator[None]:
    """Turn automatic collection off under `training.gc_steps`, or each rank would pause at its own time."""
    was_enabled = gc.isenabled()
    if training.gc_steps:
        gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@contextmanager
def no_progress_bars() -> Iterator[None]:
    """Hide the bar that transformers shows while it loads a model."""
    from transformers.utils import logging as transformers_logging

    previous = transformers_logging.set_tqdm_hook(
        lambda make, args, kwargs: make(*args, **kwargs | {"disable": True})
    )
    try:
        yield
    finally:
        transformers_logging.set_tqdm_hook(previous)
