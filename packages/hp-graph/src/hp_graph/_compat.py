"""The private names of torch that this package uses. tests/test_compat.py fails when one changes."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import _foreach_add_ as foreach_add_
from torch import _foreach_mul_ as foreach_mul_
from torch import fx, nn
from torch._dynamo.source import LocalSource
from torch._ops import OpOverload
from torch._prims_common import make_contiguous_strides_for
from torch._subclasses import FakeTensorMode
from torch._subclasses.fake_tensor import DataDependentOutputException, DynamicOutputShapeException
from torch.distributed.tensor.placement_types import _StridedShard as StridedShard
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils import _pytree as pytree

__all__ = [
    "DataDependentOutputException",
    "DynamicOutputShapeException",
    "FakeTensorMode",
    "LocalSource",
    "OpOverload",
    "StridedShard",
    "foreach_add_",
    "foreach_mul_",
    "make_contiguous_strides_for",
    "pytree",
]

functional_collectives = torch.ops._c10d_functional
COLLECTIVE_NAMESPACES = ("_c10d_functional", "_dtensor")
GROUPED_MM = torch.ops.aten._grouped_mm
TO_COPY = torch.ops.aten._to_copy.default
UNSAFE_VIEW = torch.ops.aten._unsafe_view.default


def parameter_table(module: nn.Module) -> dict[str, Any]:
    """Return the dict in which a module keeps its own parameters. Unlike setattr, it takes any tensor."""
    return module._parameters


def buffer_table(module: nn.Module) -> dict[str, Any]:
    """Return the dict in which a module keeps its own buffers."""
    return module._buffers


def is_mutable(op: OpOverload) -> bool:
    """Return whether an operator writes to one of its arguments."""
    return bool(op._schema.is_mutable)


def short_name(op: OpOverload) -> str:
    """Return an operator's name without its namespace and overload."""
    return str(op._opname)


def rename_node(node: fx.Node, name: str) -> None:
    """Give a node this name, or a similar one if it is taken."""
    node._rename(name)


def trace_symbolically(function: Callable[..., Any]) -> Callable[..., fx.GraphModule]:
    """Return `make_fx` of a function, with symbolic sizes, and with real tensors allowed as constants."""
    return make_fx(function, tracing_mode="symbolic", _allow_non_fake_inputs=True)


@contextmanager
def as_compiler() -> Iterator[None]:
    """Make `torch.compiler.is_compiling()` true, so that libraries leave out their checks of values."""
    before, torch.compiler._is_compiling_flag = torch.compiler._is_compiling_flag, True
    try:
        yield
    finally:
        torch.compiler._is_compiling_flag = before


def has_cpp_compiler() -> bool:
    """Return whether Inductor finds a C++ compiler."""
    from torch._inductor.cpp_builder import get_cpp_compiler  # It is slow to import.

    try:
        return bool(get_cpp_compiler())
    except RuntimeError:
        return False


def inductor_compile(
    graph: fx.GraphModule, examples: Sequence[Any], options: Mapping[str, Any]
) -> Callable[..., Any]:
    """Compile a graph with Inductor, for the symbolic sizes that its nodes have."""
    from torch._inductor import standalone_compile

    return standalone_compile(
        graph, list(examples), dynamic_shapes="from_graph", options={"config_patches": dict(options)}
    )
