"""GraphCompiler, which captures a graph when an input needs one, runs the passes on it, and calls it."""

import logging
from collections.abc import Callable, Hashable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.fx import GraphModule

from hp_base import digest, seed_of
from hp_graph._compat import buffer_table, foreach_add_, has_cpp_compiler, pytree
from hp_graph.capture import CaptureTarget, capture
from hp_graph.config import GraphParallelPlan, Pass, PassConfig, TrainerConfig
from hp_graph.errors import CaptureError
from hp_graph.guards import PythonGuards
from hp_graph.nodes import outputs_of
from hp_graph.passes.bucketing import bucket
from hp_graph.passes.data_parallel import data_parallel
from hp_graph.passes.inductor import compile_segments
from hp_graph.passes.overlap import overlap
from hp_graph.passes.recompute import recompute
from hp_graph.passes.repeats import join_repeats
from hp_graph.passes.views import localize_views
from hp_graph.programs import Signature, load, store
from hp_graph.sharding import like, mesh_for, shard, units_of
from hp_graph.signature import Dims, FlatInputs
from hp_graph.summary import write
from hp_graph.sums import claim_sums, with_sums
from hp_mesh import MeshContext, MeshError, choose_device, local_part, process_group, traits_of

log = logging.getLogger("hp_graph")
_GRAPHS_KEPT = 64


@dataclass(frozen=True)
class _CachedGraph:
    """A finished graph, with the conditions under which it may be used again."""

    graph: GraphModule | None  # A stored one is loaded as code alone.
    run: Callable[..., Any]
    static: dict[str, Hashable]
    guards: PythonGuards
    signature: Signature


class GraphCompiler:
    """Runs a model's forward and backward as one captured graph, with data parallelism written into it.

    Making it moves `model` to the device and shards it, so make an optimizer afterwards.
    `train_fn(model, **inputs)` returns a loss, or a loss and a dict of named values. Every rank calls
    `forward_backward` equally often.

    With `cache_key`, one process's uncompiled graphs are kept on disk. The key must change with all code and
    settings that the step depends on, but for its inputs' kinds and the modules' plain attributes.
    """

    def __init__(
        self,
        model: nn.Module,
        train_fn: Callable[..., Any],
        pass_config: PassConfig | None = None,
        parallel_plan: GraphParallelPlan | None = None,
        trainer_config: TrainerConfig | None = None,
        device: torch.device | str | None = None,
        mesh_context: MeshContext | None = None,
        dynamic: bool | None = None,
        dynamic_arg_dims: Dims | None = None,
        *,
        on_progress: Callable[[str], None] = log.info,
        cache_key: str | None = None,
    ) -> None:
        self.model, self._report, self._cache_key = model, on_progress, cache_key
        self.pass_config = config = pass_config or PassConfig(
            fsdp_degree=trainer_config.dp_shard_size if trainer_config else None
        )
        self.device = torch.device(device or (mesh_context.device if mesh_context else choose_device().torch))
        self._opened = ExitStack()
        self._opened.enter_context(process_group(self.device))
        tp = trainer_config.tp_size if trainer_config else 1
        self.mesh = mesh_for(config, mesh_context, tp, self.device)
        plan = parallel_plan or GraphParallelPlan()
        units = units_of(model, plan)
        parameters = shard(model, units, plan, self.mesh)
        self._target = CaptureTarget(model, train_fn, parameters, units, config.compute_dtype)
        if self.mesh.tp.size > 1 and not (mesh_context or any(each.tensor_parallel for each in parameters)):
            raise MeshError(
                f"tp_size is {self.mesh.tp.size}, and no parameter is cut by TP.\n"
                "Apply parallelize_module first, or use 1."
            )
        self._flatten = partial(FlatInputs.of, dynamic=bool(dynamic), chosen=dynamic_arg_dims)
        self._buffers = [
            (buffer_table(model.get_submodule(owner)), key)
            for owner, _, key in (name.rpartition(".") for name, _ in model.named_buffers())
        ]
        self._entries: list[_CachedGraph] = []  # The last one used comes first.
        self.captures = 0

    @property
    def is_compiled(self) -> bool:
        return bool(self._entries)

    @property
    def graph(self) -> GraphModule | None:
        """Return the graph that was last used, as the passes gave it to Inductor, unless it was loaded."""
        return self._entries[0].graph if self._entries else None

    def compile(self, /, **inputs: Any) -> None:
        """Capture a graph for such inputs, unless there is one. Nothing is computed."""
        self._entry_for(self._flatten(inputs))

    def forward_backward(self, /, **inputs: Any) -> tuple[Tensor, dict[str, Any]]:
        """Add to each parameter's gradient, and return this rank's loss and named values.

        Under `no_grad` only the forward runs.
        """
        call, parameters = self._flatten(inputs), self._target.parameters
        entry = self._entry_for(call)
        self._check_ranks_agree(entry.signature.schedule)
        tensors = [tensor.contiguous() for tensor in call.tensors.values()]
        # The graph has its casts in it.
        with torch.no_grad(), torch.autocast(self.device.type, enabled=False):
            state = [local_part(each.parameter) for each in parameters]
            state += [table[key] for table, key in self._buffers]
            summed = with_sums(parameters)
            loss, values, gradients = entry.run(*state, *tensors, *claim_sums(summed, entry.signature.uses))
            gradients = dict(gradients)
            # Autograd's hooks take the other gradients to their sums.
            if left := [each for each in summed if each.name in gradients]:
                torch.autograd.backward([e.parameter for e in left], [gradients.pop(e.name) for e in left])
            # A named value may be a buffer, which the next step writes to.
            values = [value.clone() if isinstance(value, Tensor) else value for value in values]
            sums, terms = [], []
            for each in (each for each in parameters if each.name in gradients):
                parameter, gradient = each.parameter, gradients[each.name]
                if parameter.grad is None:
                    parameter.grad = like(parameter, gradient)
                else:
                    sums.append(local_part(parameter.grad))
                    terms.append(gradient)
            if sums:
                foreach_add_(sums, terms)
        return loss, pytree.tree_unflatten(values, entry.signature.values)

    def _entry_for(self, call: FlatInputs) -> _CachedGraph:
        parameters, kind = [each.parameter for each in self._target.parameters], self.device.type
        static = call.static | {
            "the gradient mode": torch.is_grad_enabled(),
            "autocast": torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind),
            "what is trained, or its type": tuple((p.requires_grad, p.dtype, p.device) for p in parameters),
            "which gradients have sums": tuple(each.name for each in with_sums(self._target.parameters)),
            "a buffer's shape": tuple(
                (b.shape, b.dtype) for table, key in self._buffers if (b := table[key]) is not None
            ),
        }
        reason = None
        for entry in self._entries:
            if entry.static != static:
                cause = next(key for key in static if static[key] != entry.static.get(key))
            else:
                fits = entry.signature.accepts_sizes(call.sizes)
                cause = entry.guards.changed() or ("" if fits else "a size")
            if not cause:
                self._entries = [entry, *(other for other in self._entries if other is not entry)]
                return entry
            if entry.static["the gradient mode"] == static["the gradient mode"]:
                reason = reason or cause
        if reason:
            log.warning("capturing the graph again: %s has changed", reason)
        # The caller's autocast is for the forward alone; the graph must not be cast a second time.
        dtype, enabled = torch.get_autocast_dtype(kind), bool(static["autocast"])
        autocast = partial(torch.autocast, kind, dtype, enabled, cache_enabled=False)
        with torch.autocast(kind, enabled=False):
            entry = self._build(replace(self._target, autocast=autocast), call, static)
        self._entries = [entry, *self._entries[: _GRAPHS_KEPT - 1]]
        return self._entries[0]

    def _build(self, target: CaptureTarget, call: FlatInputs, static: dict[str, Hashable]) -> _CachedGraph:
        config = self.pass_config
        guards = PythonGuards(self.model, target.function)
        key = self._stored_as(static, guards)
        for run, signature in load(key) if key else ():
            if signature.accepts_sizes(call.sizes):
                return _CachedGraph(None, run, static, guards, signature)
        self._report("capturing the graph")
        graph = capture(target, call, guards)
        self.captures += 1
        for number, (name, apply) in enumerate(self._passes()):
            graph = apply(graph)
            graph.graph.lint()
            if config.dump_dir is not None and self.mesh.rank == 0:
                write(graph, Path(config.dump_dir, f"graph_{self.captures}", f"{number}_{name}.txt"))
        runner = graph
        # Evaluation is too short to repay a compile.
        if config.inductor_mode != "off" and torch.is_grad_enabled() and _can_compile(self.device):
            with torch.random.fork_rng(devices=[]):
                runner = compile_segments(graph, config.inductor_mode, self._report)
        graph.recompile()
        # The guard is made only now, since Inductor adds conditions of its own.
        shapes = graph.meta["fake_mode"].shape_env
        guard = shapes.produce_guards_expression(graph.meta["sizes"], ignore_static=False)
        order = [(node.target, node.meta["carries"]) for node in graph.graph.nodes if "carries" in node.meta]
        inputs = graph.graph.find_nodes(op="placeholder")
        used = [bool(node.users) for node in inputs[: len(target.parameters)]]
        schedule = seed_of((order, used, list(outputs_of(graph.graph)[2])))
        signature = Signature(guard or "True", graph.meta["values"], graph.meta["uses"], schedule)
        if key:
            store(key, graph, signature)
        return _CachedGraph(graph, runner.forward, static, guards, signature)

    def _stored_as(self, static: dict[str, Hashable], guards: PythonGuards) -> str | None:
        """A graph of several ranks names their process groups, and a dump needs the passes to run."""
        config = self.pass_config
        is_plain = config.inductor_mode == "off" and self.mesh.size == 1 and config.dump_dir is None
        if not (self._cache_key and is_plain and (values := guards.describe())):
            return None
        shapes = [(each.name, each.shape) for each in self._target.parameters]
        return digest(
            [self._cache_key, config.ac_mode, str(config.compute_dtype), repr((static, shapes)), values]
        )

    def _passes(self) -> Iterator[tuple[str, Pass]]:
        config = self.pass_config
        yield "captured", lambda graph: localize_views(join_repeats(graph))
        if config.ac_mode != "none":
            yield "recompute", partial(recompute, selective=config.ac_mode == "selective")
        reshard, mean = config.fsdp_reshard_after_forward, config.gradient_reduction == "mean"
        sharded = partial(data_parallel, parameters=self._target.parameters, mesh=self.mesh)
        yield "data_parallel", partial(sharded, reshard=reshard, mean=mean)
        if config.fsdp_bucketing:
            yield "bucketing", bucket
        if config.enable_overlap:
            yield "overlap", overlap
        for extra in config.extra_passes:
            yield getattr(extra, "__name__", "extra").strip("<>"), extra

    def _check_ranks_agree(self, schedule: int) -> None:
        """Raise if the ranks' collectives differ in order, which would mix up parameters' gradients."""
        communicates = torch.is_grad_enabled() or self.mesh.dp_shard.size > 1
        if (axis := self.mesh.dp_cp).size == 1 or not communicates:
            return
        on_host = "gloo" in dist.get_backend_config(axis.group)
        extremes = torch.tensor([schedule, -schedule], device="cpu" if on_host else self.device)
        dist.all_reduce(extremes, dist.ReduceOp.MAX, axis.group)
        if extremes.sum():
            raise CaptureError(
                "the ranks' graphs use different parameters, or use them in another order.\n"
                "Give all ranks the same Python values for what chooses the modules that run."
            )


def _can_compile(device: torch.device) -> bool:
    if not traits_of(device).is_host or has_cpp_compiler():
        return True
    log.warning("the graph runs uncompiled, which is slower: Inductor finds no C++ compiler")
    return False
