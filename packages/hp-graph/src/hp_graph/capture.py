"""Forward and backward as one graph without mutation, traced on fake tensors as if on one device.

Its inputs are the parameters, the buffers, the call's tensors and the gradients' sums. Its output is the
loss, the named values, and by parameter name the gradients that no kernel has added to their sums.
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
from torch.distributed.tensor import DTensor
from torch.fx.experimental.proxy_tensor import get_proxy_mode
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv

from hp_graph._compat import (
    FakeTensorMode,
    LocalSource,
    as_compiler,
    buffer_table,
    parameter_table,
    pytree,
    rename_node,
    trace_symbolically,
)
from hp_graph.errors import CaptureError, as_capture_error
from hp_graph.guards import PythonGuards, python_random_state
from hp_graph.nodes import ROOT, NodePlace, aten, mutates, operator_of
from hp_graph.sharding import GraphParameter
from hp_graph.signature import FlatInputs
from hp_graph.sums import Uses, fake_sums, offer_sums, with_sums
from hp_kernels import sum_gradients_in_fp32

log = logging.getLogger("hp_graph")


@dataclass(frozen=True)
class CaptureTarget:
    """A model with its loss function, and what a capture needs to know about both."""

    model: nn.Module
    function: Callable[..., Any]
    parameters: Sequence[GraphParameter]
    units: Sequence[str]
    dtype: torch.dtype | None
    autocast: Callable[[], AbstractContextManager[Any]] = nullcontext


def capture(target: CaptureTarget, call: FlatInputs, guards: PythonGuards) -> fx.GraphModule:
    """Trace one step. `meta` has the `fake_mode`, symbolic `sizes`, `values`' structure and sums' `uses`."""
    shapes = ShapeEnv(allow_scalar_outputs=False, allow_dynamic_output_shape_ops=False)
    mode = FakeTensorMode(shape_env=shapes, allow_non_fake_inputs=True, static_shapes=True)
    buffers = dict(target.model.named_buffers())
    sizes = {
        (path, dim): _symbol(shapes, f"{path} {dim}", call.tensors[path].shape[dim])
        for path, dims in call.dynamic.items()
        for dim in dims
    }
    with mode:
        fakes = [_fake_parameter(parameter, target.dtype) for parameter in target.parameters]
        fakes += [
            torch.empty_strided(b.shape, b.stride(), dtype=b.dtype, device=b.device) for b in buffers.values()
        ]
        for path, tensor in call.tensors.items():
            shape = [sizes.get((path, dim), size) for dim, size in enumerate(tensor.shape)]
            fakes.append(torch.empty(shape, dtype=tensor.dtype, device=tensor.device))
        fakes += (sums := fake_sums(with_sums(target.parameters)))
    step = _TracedStep(target, call, guards)
    try:
        with as_compiler():
            graph = trace_symbolically(lambda *tensors: step(tensors))(*fakes)
        _check_no_side_effects(graph)
        if any(map(mutates, graph.graph.nodes)):
            replay = torch.func.functionalize(lambda *tensors: _Replay(graph).run(*tensors))
            graph = trace_symbolically(lambda *tensors: replay(*tensors))(*(fake.detach() for fake in fakes))
    except CaptureError:
        raise
    except Exception as error:  # The user's code may raise anything.
        raise as_capture_error(error) from error
    names = [*(parameter.name for parameter in target.parameters), *buffers, *call.tensors]
    _clean_up(graph, names + ["sum"] * len(sums), step)
    for node in graph.graph.find_nodes(op="placeholder")[len(names) :]:
        node.meta["is_sum"] = True
    graph.meta.update(fake_mode=mode, sizes=list(sizes.values()), values=step.structure, uses=step.uses)
    return graph


def _symbol(shapes: ShapeEnv, name: str, size: int) -> Any:
    source = LocalSource(name)
    symbol = shapes.create_symbol(size, source, DimDynamic.DYNAMIC)
    return shapes.create_symintnode(symbol, hint=size, source=source)


def _fake_parameter(parameter: GraphParameter, dtype: torch.dtype | None) -> Tensor:
    real = parameter.parameter
    if dtype is None or not real.is_floating_point():
        dtype = real.dtype
    elif parameter.keep_in_fp32:
        dtype = torch.float32
    return torch.empty(parameter.shape, dtype=dtype, device=real.device, requires_grad=real.requires_grad)


class _PlaceRecorder:
    """Gives each traced node the place that was current when it was made."""

    def __init__(self) -> None:
        self.place: NodePlace | None = NodePlace("forward", ROOT)
        self._graph: fx.Graph = get_proxy_mode().tracer.graph  # type: ignore[union-attr]

    def move_to(self, place: NodePlace | None) -> None:
        """Give the nodes since the last move the current place, and go on in `place`."""
        for node in reversed(self._graph.nodes):
            if "place" in node.meta or node.op == "placeholder":
                break
            node.meta["place"] = self.place
        self.place = place

    def enter(self, unit: str, _: nn.Module, args: Any, kwargs: Any) -> None:
        """Note that a unit's forward begins, and that its backward ends with its inputs' gradients."""
        if self.place == ("forward", ROOT):
            self.move_to(NodePlace("forward", unit))
            self._on_gradient((args, kwargs), partial(self._end_backward, unit))

    def _end_backward(self, unit: str) -> None:
        # The block before may have begun its own already.
        if self.place == ("backward", unit):
            self.move_to(NodePlace("backward", ROOT))

    def leave(self, unit: str, _: nn.Module, __: Any, output: Any) -> None:
        """Note that a unit's forward ends, and that its backward begins with its output's gradient."""
        if self.place == ("forward", unit):
            self.move_to(NodePlace("forward", ROOT))
            self._on_gradient(output, lambda: self.move_to(NodePlace("backward", unit)))

    @staticmethod
    def _on_gradient(tree: Any, act: Callable[[], None]) -> None:
        for leaf in pytree.tree_leaves(tree):
            if isinstance(leaf, Tensor) and leaf.grad_fn is not None:
                leaf.register_hook(lambda _: act())


class _TracedStep:
    """The function that is traced. It returns a flat list."""

    def __init__(self, target: CaptureTarget, call: FlatInputs, guards: PythonGuards) -> None:
        self._target, self._call, self._guards = target, call, guards
        self.gradient_names: list[str] = []
        self.structure = pytree.tree_structure({})
        self.uses: Uses = {}

    def __call__(self, tensors: Sequence[Tensor]) -> list[Any]:
        target, places, given = self._target, _PlaceRecorder(), iter(tensors)
        parameters = {parameter.name: next(given) for parameter in target.parameters}
        buffers = {name: next(given) for name, _ in target.model.named_buffers()}
        inputs = self._call.with_tensors([next(given) for _ in self._call.tensors])
        summed = {each.name: parameters[each.name] for each in with_sums(target.parameters)}
        self.uses = offer_sums(summed, list(given))
        with ExitStack() as stack:
            stack.enter_context(self._swapped(parameters, buffers))
            for unit in target.units:
                module = target.model.get_submodule(unit)
                enter = partial(places.enter, unit)
                stack.enter_context(module.register_forward_pre_hook(enter, prepend=True, with_kwargs=True))
                stack.enter_context(module.register_forward_hook(partial(places.leave, unit)))
            with target.autocast():
                loss, values = _checked(target.function(target.model, **inputs))
            places.move_to(NodePlace("backward", ROOT))
            gradients = _gradients(loss, parameters) if torch.is_grad_enabled() else {}
        leaves, self.structure = pytree.tree_flatten(values)
        self.gradient_names = list(gradients)
        places.move_to(None)
        return [loss, *leaves, *gradients.values()]

    @contextmanager
    def _swapped(self, parameters: Mapping[str, Tensor], buffers: Mapping[str, Tensor]) -> Iterator[None]:
        """Put these into the model for a while. A buffer that it assigns is copied into the old one."""
        model, random_state = self._target.model, python_random_state()
        saved: list[tuple[Any, dict[str, Any]]] = [
            (table, dict(table))
            for m in model.modules()
            for table in (vars(m), parameter_table(m), buffer_table(m))
        ]
        fakes = dict(zip(model.buffers(), buffers.values(), strict=True))
        slots = [
            (buffer_table(m), key, fakes[b])
            for m in model.modules()
            for key, b in buffer_table(m).items()
            if b is not None
        ]
        try:
            for parameter in self._target.parameters:
                value = parameters[parameter.name]
                if parameter.tensor_parallel:
                    value = parameter.tensor_parallel.wrap(value)
                for table, key in parameter.slots:
                    table[key] = value
            for table, key, fake in slots:
                table[key] = fake
            yield
            own, others = self._guards.drop_changed()
            if others:
                log.warning(
                    "train_fn changes %s, which happens at a capture only, and not in each step", others[0]
                )
            changed = own[0] if own else None
            if not changed and python_random_state() != random_state:
                changed = "Python's or NumPy's random state"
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
    trainable = {name: tensor for name, tensor in parameters.items() if tensor.requires_grad}
    if not trainable or not loss.requires_grad:
        raise CaptureError("the loss depends on no trainable parameter.\nCompute it from train_fn's model.")
    sum_gradients_in_fp32(loss)
    found = torch.autograd.grad(loss, list(trainable.values()), allow_unused=True)
    return {name: gradient for name, gradient in zip(trainable, found, strict=True) if gradient is not None}


class _Replay(fx.Interpreter):
    """Runs a graph under a second trace, and gives each new node the place of the old one."""

    def run(self, *args: Any, **kwargs: Any) -> Any:
        self._places, self.extra_traceback = _PlaceRecorder(), False
        return super().run(*args, **kwargs)

    def run_node(self, n: fx.Node) -> Any:
        self._places.move_to(n.meta.get("place"))
        return super().run_node(n)


def _check_no_side_effects(graph: fx.GraphModule) -> None:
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


def _clean_up(graph: fx.GraphModule, names: Sequence[str], step: _TracedStep) -> None:
    """Name the inputs, structure the output, and drop the nodes that only autograd needed."""
    graph.graph.set_codegen(fx.graph.CodeGen())
    for node, name in zip(graph.graph.find_nodes(op="placeholder"), names, strict=True):
        rename_node(node, re.sub(r"\W", "_", name))
        node.target = node.name
    output = graph.graph.output_node()
    loss, *rest = cast(list[Any], output.args[0])
    count = step.structure.num_leaves
    output.args = ((loss, rest[:count], dict(zip(step.gradient_names, rest[count:], strict=True))),)
    for node in list(graph.graph.nodes):
        if node.target in (aten.detach.default, aten.alias.default):
            node.replace_all_uses_with(node.args[0])
            graph.graph.erase_node(node)
        elif node.op == "get_attr":
            node.meta["place"] = None
            graph.graph.find_nodes(op="placeholder")[-1].append(node)
    graph.graph.eliminate_dead_code()
