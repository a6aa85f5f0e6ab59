"""Graphs for a model and its loss: captured when an input needs one, run through the passes, and called."""

import hashlib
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
from torch.fx.experimental.symbolic_shapes import SYMPY_INTERP
from torch.utils import _pytree as pytree

from hp_graph.capture import Subject, capture
from hp_graph.config import GraphParallelPlan, Pass, PassConfig, TrainerConfig
from hp_graph.errors import CaptureError
from hp_graph.nodes import outputs_of
from hp_graph.passes.bucketing import bucket
from hp_graph.passes.data_parallel import data_parallel
from hp_graph.passes.inductor import compile_segments
from hp_graph.passes.overlap import overlap
from hp_graph.passes.recompute import recompute
from hp_graph.passes.views import localize_views
from hp_graph.sharding import like, mesh_for, shard, units_of
from hp_graph.signature import Call, Dims
from hp_graph.summary import write
from hp_graph.surroundings import Surroundings
from hp_mesh import MeshContext, MeshError, choose_device, local_part, process_group

log = logging.getLogger("hp_graph")
_GRAPHS_KEPT = 64


@dataclass(frozen=True)
class _Entry:
    graph: GraphModule
    run: Callable[..., Any]
    facts: dict[str, Hashable]
    surroundings: Surroundings
    guard: Any  # code that holds for the sizes that the graph is valid for
    schedule: int  # a digest of its collectives' order

    def fits(self, sizes: list[int]) -> bool:
        return bool(eval(self.guard, SYMPY_INTERP, {"L": {f"t{at}": size for at, size in enumerate(sizes)}}))


class GraphCompiler:
    """Making it moves `model` to the device and shards it, so make an optimizer afterwards.

    `train_fn(model, **inputs)` returns a loss, or a loss and a dict of named values. Every rank calls
    `forward_backward` equally often.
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
    ) -> None:
        self.model, self._report = model, on_progress
        self.pass_config = config = pass_config or PassConfig(
            fsdp_degree=trainer_config.dp_shard_size if trainer_config else None
        )
        self.device = torch.device(device or (mesh_context.device if mesh_context else choose_device().torch))
        self._opened = ExitStack()
        self._opened.enter_context(process_group(self.device))
        self.mesh = mesh_for(
            config, mesh_context, trainer_config.tp_size if trainer_config else 1, self.device
        )
        plan = parallel_plan or GraphParallelPlan()
        units = units_of(model, plan)
        self._subject = Subject(
            model, train_fn, shard(model, units, plan, self.mesh), units, config.compute_dtype
        )
        if (
            self.mesh.tp.size > 1
            and not mesh_context
            and not any(one.tensor_parallel for one in self._subject.held)
        ):
            raise MeshError(
                f"tp_size is {self.mesh.tp.size}, and no parameter is cut by TP.\n"
                "Apply parallelize_module first, or use 1."
            )
        self._take_apart = partial(Call.of, dynamic=bool(dynamic), chosen=dynamic_arg_dims)
        self._buffers = [
            (model.get_submodule(owner)._buffers, key)
            for owner, _, key in (name.rpartition(".") for name, _ in model.named_buffers())
        ]
        self._entries: list[_Entry] = []  # the last one used comes first
        self.captures = 0

    @property
    def is_compiled(self) -> bool:
        return bool(self._entries)

    @property
    def graph(self) -> GraphModule | None:
        """The one last used, as the passes gave it to Inductor."""
        return self._entries[0].graph if self._entries else None

    def compile(self, /, **inputs: Any) -> None:
        """Capture a graph for such inputs, unless there is one. Nothing is computed."""
        self._entry_for(self._take_apart(inputs))

    def forward_backward(self, /, **inputs: Any) -> tuple[Tensor, dict[str, Any]]:
        """Add to each parameter's gradient, and return this rank's loss. Under `no_grad`, forward alone."""
        call, held = self._take_apart(inputs), self._subject.held
        entry = self._entry_for(call)
        self._check_ranks_agree(entry.schedule)
        tensors = [tensor.contiguous() for tensor in call.tensors.values()]
        # The graph has its casts in it.
        with torch.no_grad(), torch.autocast(self.device.type, enabled=False):
            state = [local_part(one.parameter) for one in held] + [table[key] for table, key in self._buffers]
            loss, values, gradients = entry.run(*state, *tensors)
            # A named value may be a buffer, which the next step writes to.
            values = [value.clone() if isinstance(value, Tensor) else value for value in values]
            sums, terms = [], []
            for parameter, gradient in (
                (one.parameter, gradients[one.name]) for one in held if one.name in gradients
            ):
                if parameter.grad is None:
                    parameter.grad = like(parameter, gradient)
                else:
                    sums.append(local_part(parameter.grad))
                    terms.append(gradient)
            if sums:
                torch._foreach_add_(sums, terms)
        return loss, pytree.tree_unflatten(values, entry.graph.meta["values"])

    def _entry_for(self, call: Call) -> _Entry:
        parameters, kind = [one.parameter for one in self._subject.held], self.device.type
        facts = call.facts | {
            "the gradient mode": torch.is_grad_enabled(),
            "autocast": torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind),
            "what is trained, or its type": tuple((p.requires_grad, p.dtype, p.device) for p in parameters),
            "a buffer's shape": tuple(
                (b.shape, b.dtype) for table, key in self._buffers if (b := table[key]) is not None
            ),
        }
        reason = None
        for entry in self._entries:
            if entry.facts != facts:
                cause = next(key for key in facts if facts[key] != entry.facts.get(key))
            else:
                cause = entry.surroundings.changed() or ("" if entry.fits(call.sizes) else "a size")
            if not cause:
                self._entries = [entry, *(other for other in self._entries if other is not entry)]
                return entry
            reason = reason or (
                cause if entry.facts["the gradient mode"] == facts["the gradient mode"] else None
            )
        if reason:
            log.warning("capturing the graph again: %s has changed", reason)
        # The caller's autocast is for the forward alone; the graph must not be cast a second time.
        autocast = partial(
            torch.autocast, kind, torch.get_autocast_dtype(kind), bool(facts["autocast"]), cache_enabled=False
        )
        with torch.autocast(kind, enabled=False):
            entry = self._build(replace(self._subject, autocast=autocast), call, facts)
        self._entries = [entry, *self._entries[: _GRAPHS_KEPT - 1]]
        return self._entries[0]

    def _build(self, subject: Subject, call: Call, facts: dict[str, Hashable]) -> _Entry:
        config = self.pass_config
        self._report("capturing the graph")
        surroundings = Surroundings(self.model, subject.function)
        graph = capture(subject, call, surroundings)
        self.captures += 1
        for number, (name, apply) in enumerate(self._passes()):
            graph = apply(graph)
            graph.graph.lint()
            if config.dump_dir is not None and self.mesh.rank == 0:
                write(graph, Path(config.dump_dir, f"graph_{self.captures}", f"{number}_{name}.txt"))
        runner = graph
        # Evaluation is too short to repay a compile.
        if config.inductor_mode != "off" and torch.is_grad_enabled() and _has_compiler(self.device):
            with torch.random.fork_rng(devices=[]):
                runner = compile_segments(graph, config.inductor_mode, self._report)
        graph.recompile()
        # Only now, since Inductor adds conditions of its own.
        guard = graph.meta["fake_mode"].shape_env.produce_guards_expression(
            graph.meta["sizes"], ignore_static=False
        )
        order = [(node.target, node.meta["carries"]) for node in graph.graph.nodes if "carries" in node.meta]
        used = [
            bool(node.users) for node in graph.graph.find_nodes(op="placeholder")[: len(self._subject.held)]
        ]
        digest = hashlib.blake2b(
            repr((order, used, list(outputs_of(graph.graph)[2]))).encode(), digest_size=7
        )
        code = compile(guard or "True", "<guard>", "eval")
        return _Entry(graph, runner.forward, facts, surroundings, code, int.from_bytes(digest.digest()))

    def _passes(self) -> Iterator[tuple[str, Pass]]:
        config = self.pass_config
        yield "captured", localize_views
        if config.ac_mode != "none":
            yield "recompute", partial(recompute, selective=config.ac_mode == "selective")
        choices: dict[str, Any] = {
            "reshard": config.fsdp_reshard_after_forward,
            "mean": config.gradient_reduction == "mean",
        }
        yield "data_parallel", partial(data_parallel, held=self._subject.held, mesh=self.mesh, **choices)
        if config.fsdp_bucketing:
            yield "bucketing", bucket
        if config.enable_overlap:
            yield "overlap", overlap
        for extra in config.extra_passes:
            yield getattr(extra, "__name__", "extra").strip("<>"), extra

    def _check_ranks_agree(self, schedule: int) -> None:
        """Ranks capture on their own, and unlike orders would add one parameter's gradient to another's."""
        if (axis := self.mesh.dp_cp).size == 1 or not (
            torch.is_grad_enabled() or self.mesh.dp_shard.size > 1
        ):
            return
        on_host = "gloo" in dist.get_backend_config(axis.group)
        extremes = torch.tensor([schedule, -schedule], device="cpu" if on_host else self.device)
        dist.all_reduce(extremes, dist.ReduceOp.MAX, axis.group)
        if extremes.sum():
            raise CaptureError(
                "the ranks' graphs use different parameters, or use them in another order.\n"
                "Give all ranks the same Python values for what chooses the modules that run."
            )


def _has_compiler(device: torch.device) -> bool:
    from torch._inductor.cpp_builder import get_cpp_compiler

    try:
        return device.type != "cpu" or bool(get_cpp_compiler())
    except RuntimeError:
        log.warning("the graph runs uncompiled, which is slower: Inductor finds no C++ compiler")
        return False
