"""A finished graph as Python source, which a later process loads in place of tracing."""

import io
import math
import operator
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, fields
from functools import cached_property, partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx.experimental.symbolic_shapes import SYMPY_INTERP

from hp_base import PRIVATE, digest, private_cache, write_atomically
from hp_graph._compat import pytree
from hp_graph.sums import Uses


@dataclass(frozen=True)
class Signature:
    """What a caller has to know about a graph."""

    size_guard: str  # This expression is true for the sizes that the graph is valid for.
    values: pytree.TreeSpec
    uses: Uses
    schedule: int  # This is a digest of the order of its collectives.

    @cached_property
    def _size_guard(self) -> Any:
        return compile(self.size_guard, "<guard>", "eval")

    def accepts_sizes(self, sizes: list[int]) -> bool:
        symbols = {f"t{at}": size for at, size in enumerate(sizes)}
        return bool(eval(self._size_guard, SYMPY_INTERP, {"L": symbols}))


def store(key: str, graph: fx.GraphModule, signature: Signature) -> None:
    """Keep a graph in hp's cache, unless it calls a function that a later process could not find."""
    code = graph.graph.python_code("self")
    constants = {node.target: getattr(graph, node.target) for node in graph.graph.find_nodes(op="get_attr")}
    if code.globals.keys() <= _namespace().keys() and all(isinstance(c, Tensor) for c in constants.values()):
        described = {field.name: getattr(signature, field.name) for field in fields(signature)}
        described |= {"values": pytree.treespec_dumps(signature.values)}
        torch.save((code.src, constants, described), content := io.BytesIO())
        with suppress(OSError):  # A cache that cannot be written costs only time.
            write_atomically(_folder() / f"{key}-{digest(signature.size_guard)}", content.getvalue(), PRIVATE)


def load(key: str) -> Iterator[tuple[Callable[..., Any], Signature]]:
    """Yield the graphs that were stored under this key, for any sizes."""
    with suppress(Exception):  # What cannot be read is traced and stored again.
        for file in sorted(_folder().glob(f"{key}-*")):
            source, constants, described = torch.load(file)
            exec(source, namespace := _namespace())
            signature = Signature(**described | {"values": pytree.treespec_loads(described["values"])})
            yield partial(namespace["forward"], SimpleNamespace(**constants)), signature


def _folder() -> Path:
    return private_cache("graphs")


def _namespace() -> dict[str, Any]:
    return fx.Graph().python_code("self").globals | {"operator": operator, "math": math}
