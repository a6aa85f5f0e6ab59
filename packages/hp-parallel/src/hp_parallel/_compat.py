"""The private names of torch that this package uses. tests/test_compat.py fails when one changes."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.utils._python_dispatch import _disable_current_modes as without_dispatch_modes
from torch.utils._pytree import tree_leaves, tree_map_only

__all__ = ["tree_leaves", "tree_map_only", "without_dispatch_modes"]

functional_collectives = torch.ops._c10d_functional
foreach_add_, foreach_copy_ = torch._foreach_add_, torch._foreach_copy_
FP8_MATMUL = torch.ops.aten._scaled_mm.default


def in_backward() -> bool:
    """Return whether autograd is running a backward pass on this thread."""
    return torch._C._current_graph_task_id() != -1


def is_dry_run(tensor: torch.Tensor) -> bool:
    """Return whether a tensor has no values, and no graph is being made of what happens to it."""
    keys = torch._C._TorchDispatchModeKey
    tracing = any(torch._C._get_dispatch_mode(key) for key in (keys.FAKE, keys.PROXY))
    return isinstance(tensor, torch._subclasses.FakeTensor) and not tracing


def checkpoint_by_hooks(module: nn.Module, **options: Callable[[], Any]) -> None:
    """Checkpoint a module's activations through hooks, without wrapping it in another module."""
    from torch.distributed._composable import checkpoint  # It is slow to import.

    checkpoint(module, **options)


def finish_fsdp_backward(root: Any) -> None:
    """Run what FSDP does when a backward ends. No public call does; torch's own pipeline does it this way."""
    from torch.distributed.fsdp import fully_shard  # It is slow to import.

    fully_shard.state(root)._root_post_backward_final_callback()  # type: ignore[attr-defined]


def gathered_parameters(unit: Any) -> list[tuple[nn.Parameter, Any]]:
    """Return a running FSDP unit's whole parameters, and what holds each `unsharded_accumulated_grad`."""
    group = unit._get_fsdp_state()._fsdp_param_group
    return [(holder.unsharded_param, holder) for holder in group.fsdp_params] if group else []


@contextmanager
def ignoring_profiler_marks() -> Iterator[None]:
    """Let selective checkpointing pass over the profiler's operators, and restore torch's set afterwards."""
    from torch.utils.checkpoint import SAC_IGNORED_OPS

    profiler = torch.ops.profiler
    marks = {profiler._record_function_enter_new.default, profiler._record_function_exit._RecordFunction}
    added = marks - SAC_IGNORED_OPS
    SAC_IGNORED_OPS.update(added)
    try:
        yield
    finally:
        SAC_IGNORED_OPS.difference_update(added)


def dynamo_settings(*, max_graphs: int) -> AbstractContextManager[Any]:
    """Return the settings of the compiler's front end under which blocks are compiled."""
    patch: AbstractContextManager[Any] = torch._dynamo.config.patch(
        recompile_limit=max_graphs,
        specialize_float=True,
        # With the `kernels` package installed, attention sets a context variable and puts it back.
        skip_fwd_side_effects_in_bwd_under_checkpoint=True,
    )
    return patch


def inductor_options(*, rounds_as_eager: bool = False) -> dict[str, bool]:
    """Return those of the wanted options that this version of Inductor has."""
    wanted = (
        "fallback_random",  # With torch's own generator, dropout draws what it draws uncompiled.
        "triton.mix_order_reduction_non_strict_mode",  # Else a micro-batch's size may need another graph.
        *(["emulate_precision_casts"] if rounds_as_eager else []),
    )
    return dict.fromkeys(set(wanted) & set(torch._inductor.list_options()), True)


def alike_replaced_forwards() -> dict[str, Any]:
    """Return the options under which layers with equal `partial`s as their forwards share a graph.

    torch 2.11 guards on each one's identity. Its function and arguments have guards of their own.
    """

    def keeps(guard: Any) -> bool:
        return not (guard.guard_type == "CLOSURE_MATCH" and isinstance(guard.value, partial))

    knows = hasattr(torch._dynamo.variables.nn_module, "guard_to_detect_forward_partial_monkeypatching")
    return {} if knows else {"guard_filter_fn": lambda guards: list(map(keeps, guards))}


def independent_sizes() -> AbstractContextManager[Any]:
    """Keep the compiler from assuming that sizes which happen to be equal at first are always equal."""
    from torch.fx.experimental import _config as shape_config

    patch: AbstractContextManager[Any] = shape_config.patch(use_duck_shape=False)  # type: ignore[attr-defined]
    return patch


def compiling_backward_at_once() -> AbstractContextManager[Any]:
    """Compile a graph's backward together with its forward, and not when it first runs."""
    patch: AbstractContextManager[Any] = torch._functorch.config.patch(force_non_lazy_backward_lowering=True)
    return patch


def mark_any_length(tensor: torch.Tensor) -> None:
    """Keep the size of the first dimension out of a graph's guards, also where it is 0 or 1."""
    torch._dynamo.decorators.mark_unbacked(tensor, 0)


def compile_error() -> type[Exception]:
    """Return the base class of the errors that compiling raises."""
    return torch._dynamo.exc.TorchDynamoException


def too_many_graphs_error() -> type[Exception]:
    """Return the error that a function raises when it has used up its compilations."""
    return torch._dynamo.exc.FailOnRecompileLimitHit
