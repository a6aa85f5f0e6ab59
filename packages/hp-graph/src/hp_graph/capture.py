"""Forward and backward as one graph without mutation, traced on fake tensors as if on one device.

Its inputs are the parameters, the buffers and the call's tensors. Its output is the loss, the named
values, and the gradients by parameter name.
"""

import logging
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor, fx, nn
from torch._dynamo.source import LocalSource
from torch._subclasses import FakeTensorMode
from torch.distributed.tensor import DTensor
from torch.fx.experimental.proxy_tensor import get_proxy_mode, make_fx
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv
from torch.utils import _pytree as pytree

from hp_graph.errors import CaptureError, explained
from hp_graph.nodes import ROOT, Place, aten, mutates, operator_of
from hp_graph.sharding import Held
from hp_graph.signature import Call
from hp_graph.surroundings import Surroundings, dice

log = logging.getLogger("hp_graph")


@dataclass(frozen=True)
class Subject:
    model: nn.Module
    function: Callable[..., Any]
    held: Sequence[Held]
    units: Sequence[str]
    dtype: torch.dtype | None
    autocast: Callable[[], AbstractContextManager[Any]] = nullcontext


def capture(subject: Subject, call: Call, surroundings: Surroundings) -> fx.GraphModule:
    """`meta` has the `fake_mode`, the symbolic `sizes` of the call, and the `values`' structure."""
    shapes = ShapeEnv(allow_scalar_outputs=False, allow_dynamic_output_shape_ops=False)
    mode, buffers = (
        FakeTensorMode(shape_env=shapes, allow_non_fake_inputs=True, static_shapes=True),
        dict(subject.model.named_buffers()),
    )
    sizes = {
        (path, dim): _symbol(shapes, f"{path} {dim}", call.tensors[path].shape[dim])
        for path, dims in call.dynamic.items()
        for dim in dims
    }
    with mode:
        fakes = [_fake_parameter(held, subject.dtype) for held in subject.held]
        fakes += [
            torch.empty_strided(b.shape, b.stride(), dtype=b.dtype, device=b.device) for b in buffers.values()
        ]
        for path, tensor in call.tensors.items():
            shape = [sizes.get((path, dim), size) for dim, size in enumerate(tensor.shape)]
            fakes.append(torch.empty(shape, dtype=tensor.dtype, device=tensor.device))
    step, trace = (
        _Step(subject, call, surroundings),
        partial(make_fx, tracing_mode="symbolic", _allow_non_fake_inputs=True),
    )
    try:
        with _compiling():
            graph = trace(lambda *tensors: step(tensors))(*fakes)
        _check_sealed(graph)
        if any(map(mutates, graph.graph.nodes)):
            replay = torch.func.functionalize(lambda *tensors: _Replay(graph).run(*tensors))
            graph = trace(lambda *tensors: replay(*tensors))(*(fake.detach() for fake in fakes))
    except CaptureError:
        raise
    except Exception as error:  # the user's code may raise anything
        raise explained(error) from error
    _tidy(graph, [*(held.name for held in subject.held), *buffers, *call.tensors], step)
    graph.meta.update(fake_mode=mode, sizes=list(sizes.values()), values=step.structure)
    return graph


@contextmanager
def _compiling() -> Iterator[None]:
    """Libraries leave out their checks of tensors' values while this says that a compiler is at work."""
    before, torch.compiler._is_compiling_flag = torch.compiler._is_compiling_flag, True
    try:
        yield
    finally:
        torch.compiler._is_compiling_flag = before


def _symbol(shapes: ShapeEnv, name: str, size: int) -> Any:
    source = LocalSource(name)
    return shapes.create_symintnode(
        shapes.create_symbol(size, source, DimDynamic.DYNAMIC), hint=size, source=source
    )


def _fake_parameter(held: Held, dtype: torch.dtype | None) -> Tensor:
    real = held.parameter
    dtype = dtype if dtype and real.is_floating_point() else real.dtype
    return torch.empty(held.shape, dtype=dtype, device=real.device, requires_grad=real.requires_grad)


class _Stamps:
    """Gives each traced node the place that was current when it was made."""

    def __init__(self) -> None:
        self.place: Place | None = Place("forward", ROOT)
        self._graph: fx.Graph = get_proxy_mode().tracer.graph  # type: ignore[union-attr]

    def move_to(self, place: Place | None) -> None:
        for node in reversed(self._graph.nodes):
            if "place" in node.meta or node.op == "placeholder":
                break
            node.meta["place"] = self.place
        self.place = place

    def enter(self, unit: str, _: nn.Module, args: Any, kwargs: Any) -> None:
        if self.place == ("forward", ROOT):
            self.move_to(Place("forward", unit))
            self._on_gradient((args, kwargs), partial(self._end_backward, unit))

    def _end_backward(self, unit: str) -> None:
        # The block before may have begun its own already.
        if self.place == ("backward", unit):
            self.move_to(Place("backward", ROOT))

    def leave(self, unit: str, _: nn.Module, __: Any, output: Any) -> None:
        if self.place == ("forward", unit):
            self.move_to(Place("forward", ROOT))
            self._on_gradient(output, lambda: self.move_to(Place("backward", unit)))

    @staticmethod
    def _on_gradient(tree: Any, act: Callable[[], object]) -> None:
        def hook(_: Tensor) -> None:
            act()

        for leaf in pytree.tree_leaves(tree):
            if isinstance(leaf, Tensor) and leaf.grad_fn is not None:
                leaf.register_hook(hook)


class _Step:
    """The function that is traced. It returns a flat list."""

    def __init__(self, subject: Subject, call: Call, surroundings: Surroundings) -> None:
        self._subject, self._call, self._surroundings = subject, call, surroundings
        self.learned: list[str] = []
        self.structure = pytree.tree_structure({})

    def __call__(self, tensors: Sequence[Tensor]) -> list[Any]:
        subject, stamps, given = self._subject, _Stamps(), iter(tensors)
        parameters = {held.name: next(given) for held in subject.held}
        buffers = {name: next(given) for name, _ in subject.model.named_buffers()}
        with ExitStack() as stack:
            stack.enter_context(self._swapped(parameters, buffers))
            for unit in subject.units:
                module = subject.model.get_submodule(unit)
                stack.enter_context(
                    module.register_forward_pre_hook(
                        partial(stamps.enter, unit), prepend=True, with_kwargs=True
                    )
                )
                stack.enter_context(module.register_forward_hook(partial(stamps.leave, unit)))
            with subject.autocast():
                loss, values = _checked(
                    subject.function(subject.model, **self._call.with_tensors(list(given)))
                )
            stamps.move_to(Place("backward", ROOT))
            gradients = _gradients(loss, parameters) if torch.is_grad_enabled() else {}
        leaves, self.structure = pytree.tree_flatten(values)
        self.learned = list(gradients)
        stamps.move_to(None)
        return [loss, *leaves, *gradients.values()]

    @contextmanager
    def _swapped(self, parameters: Mapping[str, Tensor], buffers: Mapping[str, Tensor]) -> Iterator[None]:
        """The model holds these for a while. A buffer that it assigns anew is copied into the old one."""
        model, drawn = self._subject.model, dice()
        saved: list[tuple[Any, dict[str, Any]]] = [
            (table, dict(table)) for m in model.modules() for table in (vars(m), m._parameters, m._buffers)
        ]
        fakes = dict(zip(model.buffers(), buffers.values(), strict=True))
        slots = [
            (m._buffers, key, fakes[b])
            for m in model.modules()
            for key, b in m._buffers.items()
            if b is not None
        ]
        try:
            for held in self._subject.held:
                value = (
                    held.tensor_parallel.around(parameters[held.name])
                    if held.tensor_parallel
                    else parameters[held.name]
                )
                for module, key in held.owners:
                    module._parameters[key] = value  # type: ignore[assignment]
            for table, key, fake in slots:
                table[key] = fake
            yield
            own, others = self._surroundings.changed_by_the_step()
            if others:
                log.warning(
                    "train_fn changes %s, which happens at a capture only, and not in each step", others[0]
                )
            changed = own[0] if own else "Python's or NumPy's random state" * (dice() != drawn)
            for table, key, fake in slots:
                if (new := table[key]) is None or (new.shape, new.dtype) != (fake.shape, fake.dtype):
                    changed = f"the shape or type of {key}"
                elif new is not fake:
                    fake.copy_(new.detach())
            if changed:
                raise CaptureError(
                    f"the step changes {changed}, which a graph would not do again.\n"
                    "Keep such state in a buffer, draw from torch, or give the value as an input."
                )
        finally:
            for own, content in saved:
                own.clear()
                own.update(content)


def _checked(result: Any) -> tuple[Tensor, Mapping[str, Any]]:
    result = pytree.tree_map_only(DTensor, DTensor.full_tensor, result)
    loss, values = result if isinstance(result, tuple | list) and len(result) == 2 else (result, {})
    if not isinstance(loss, Tensor) or loss.numel() != 1 or not isinstance(values, Mapping):
        raise CaptureError(
            "train_fn returned no scalar loss.\nReturn a loss, or a loss and a dict of named values."
        )
    return loss, dict(values)


def _gradients(loss: Tensor, parameters: Mapping[str, Tensor]) -> dict[str, Tensor]:
    learning = {name: tensor for name, tensor in parameters.items() if tensor.requires_grad}
    if not learning or not loss.requires_grad:
        raise CaptureError("the loss depends on no trainable parameter.\nCompute it from train_fn's model.")
    found = torch.autograd.grad(loss, list(learning.values()), allow_unused=True)
    return {name: gradient for name, gradient in zip(learning, found, strict=True) if gradient is not None}


class _Replay(fx.Interpreter):
    """Traced again, each node hands its place on."""

    def run(self, *args: Any, **kwargs: Any) -> Any:
        self._stamps, self.extra_traceback = _Stamps(), False
        return super().run(*args, **kwargs)

    def run_node(self, n: fx.Node) -> Any:
        self._stamps.move_to(n.meta.get("place"))
        return super().run_node(n)


def _check_sealed(graph: fx.GraphModule) -> None:
    for node in graph.graph.nodes:
        if (op := operator_of(node)) and op.namespace == "c10d":
            raise CaptureError(
                f"the step calls {op}, a collective that works in place.\n"
                "Use torch.distributed._functional_collectives, or call it outside train_fn."
            )
        if node.op == "get_attr" and getattr(getattr(graph, node.target), "requires_grad", False):
            raise CaptureError(
                "the step uses a tensor that needs a gradient, and is no parameter of the model.\n"
                "Put it into the model, or call requires_grad_(False) on it."
            )
        if mutates(node) and node.all_input_nodes[0].op == "get_attr":
            raise CaptureError("the step changes a tensor from outside it.\nMake that a buffer of the model.")


def _tidy(graph: fx.GraphModule, names: Sequence[str], step: _Step) -> None:
    """Readable inputs, a structured output, and no node that only autograd needed."""
    graph.graph.set_codegen(fx.graph.CodeGen())
    for node, name in zip(graph.graph.find_nodes(op="placeholder"), names, strict=True):
        node._rename(re.sub(r"\W", "_", name))
        node.target = node.name
    output = graph.graph.output_node()
    loss, *rest = cast(list[Any], output.args[0])
    count = step.structure.num_leaves
    output.args = ((loss, rest[:count], dict(zip(step.learned, rest[count:], strict=True))),)
    for node in list(graph.graph.nodes):
        if node.target in (aten.detach.default, aten.alias.default):
            node.replace_all_uses_with(node.args[0])
            graph.graph.erase_node(node)
        elif node.op == "get_attr":
            node.meta["place"] = None
            graph.graph.find_nodes(op="placeholder")[-1].append(node)
    graph.graph.eliminate_dead_code()
