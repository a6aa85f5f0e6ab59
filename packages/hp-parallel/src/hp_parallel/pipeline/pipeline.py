"""Pipeline parallelism on an unchanged module: its own forward runs, past stand-ins for what is elsewhere."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from hp_mesh import MeshContext
from hp_parallel.data_parallel.parameters import ShardedParameters
from hp_parallel.pipeline.zero_bubble import DeferredGradients
from hp_parallel.plan.plan import Plan
from hp_parallel.wrapping import hidden_input, with_hidden_input, wrap_forward


class StageEnd(Exception):
    """Ends a forward where its stage ends. A forward that catches it may set `loss`, and must raise it on."""

    def __init__(self, hidden: Tensor) -> None:
        super().__init__()
        self.hidden = hidden
        self.loss: Tensor | None = None  # a term that this stage adds to the step's loss


class PPMissingLayer(nn.Module):
    """Stands in for another stage's module, and has its plain attributes."""

    def __init__(self, module: nn.Module, passes_on: Tensor | None = None) -> None:
        super().__init__()
        self.embedding_dim: int | None = None
        self._passes_on = passes_on  # None: it comes after the running stage
        self.weight = None if passes_on is None else passes_on.new_empty(0)  # models ask it for their device
        vars(self).update({key: value for key, value in vars(module).items() if _is_plain(key, value)})

    def forward(self, *args: Any, **kwargs: Any) -> Tensor:
        given = hidden_input(args, kwargs)
        if self._passes_on is None:
            raise StageEnd(given)
        if given.is_floating_point() or self.embedding_dim is None:
            return self._passes_on
        return self._passes_on.new_zeros(*given.shape, self.embedding_dim)


def _is_plain(key: str, value: object) -> bool:
    return not key.startswith("_") and isinstance(value, str | int | float | None)


def drop_other_stages(model: nn.Module, plan: Plan, mesh: MeshContext) -> None:
    mine = {name for names in plan.stages[mesh.pp.rank :: mesh.pp.size] for name in names}
    for name in {name for names in plan.stages for name in names} - mine:
        model.set_submodule(name, PPMissingLayer(model.get_submodule(name)))


class Pipeline:
    """Runs a step's micro-batches through a module that `distribute` has laid out by a plan with stages."""

    def __init__(
        self,
        module: nn.Module,
        blocks: Sequence[nn.Module],
        weights: ShardedParameters,
        plan: Plan,
        mesh: MeshContext,
        *,
        names_from: nn.Module | None = None,
    ) -> None:
        self._model = module if names_from is None else names_from
        self._weights, self._plan, self._mesh = weights, plan, mesh
        self._blocks, self._side_losses = set(blocks), list[Tensor]()
        self._deferred = DeferredGradients(blocks) if plan.schedule == "zero_bubble" else None
        self._running: tuple[int, Tensor] | None = None  # the stage, and what it received
        wrap_forward(module, self._ending_early)

    @property
    def count_multiple(self) -> int:
        """A step's number of micro-batches must be a multiple of this, and at least `pp`."""
        return 1 if self._plan.schedule == "1f1b" else self._mesh.pp.size

    def step(self, run: Callable[[int], Any], count: int, hidden: Tensor) -> Tensor:
        """Forward, and backward unless gradients are off. Returns this rank's sum of `StageEnd.loss`.

        `run(index)` calls the module on a micro-batch. On the last stage it returns the loss; elsewhere
        the module's output is the hidden state, which it returns as it is. `hidden` has the shape and
        type of that state, the same for all `count` micro-batches. `finish_gradients` comes after.
        """
        # Slow to import, and most runs have no pipeline.
        from torch.distributed import pipelining

        total, pp, device = len(self._plan.stages), self._mesh.pp, self._mesh.device
        learning = torch.is_grad_enabled()
        state = torch.empty_like(hidden, device="meta", requires_grad=learning)
        indices, loss = torch.arange(count), torch.empty((), device="meta", requires_grad=learning)
        stages = [
            pipelining.PipelineStage(
                _Part(partial(self._run_stage, index, run, state)),
                index,
                total,
                device,
                input_args=state if index else indices[:1],
                output_args=state if index < total - 1 else loss,
                group=pp.group,
                dw_builder=partial(self._deferred.take, self._weights.after_backward)
                if self._deferred
                else None,
            )
            for index in range(pp.rank, total, pp.size)
        ]
        kind: Any = {
            "1f1b": pipelining.Schedule1F1B,
            "interleaved": pipelining.ScheduleInterleaved1F1B,
            "zero_bubble": pipelining.ScheduleInterleavedZeroBubble,
        }[self._plan.schedule]
        own = stages[0] if self._plan.schedule == "1f1b" else stages
        schedule = kind(own, count, loss_fn=lambda loss, _: loss, scale_grads=False)
        self._weights.before_pipeline()
        first = (indices,) if pp.rank == 0 else ()
        (schedule.step if learning else schedule.eval)(
            *first, target=indices, index=indices, return_outputs=False
        )
        found, self._side_losses = self._side_losses, []
        return torch.stack(found).sum() if found else torch.zeros((), device=device)

    def _run_stage(
        self, stage: int, run: Callable[[int], Any], state: Tensor, received: Tensor, index: Tensor
    ) -> Tensor:
        self._running = stage, received
        output: Tensor = run(int(index))
        self._running = None
        if stage < len(self._plan.stages) - 1 and (output.shape, output.dtype) != (state.shape, state.dtype):
            raise ValueError(
                f"stage {stage} hands on {tuple(output.shape)} in {output.dtype}, "
                f"and the next expects {tuple(state.shape)} in {state.dtype}"
            )
        # A frozen first stage has nothing to learn, but takes part in the backward all the same.
        return (
            output.contiguous()
            if output.requires_grad
            else output.clone().requires_grad_(state.requires_grad)
        )

    @contextmanager
    def _only(self, stage: int, received: Tensor) -> Iterator[None]:
        """Hide the modules of all other stages, this rank's own too."""
        own = self._plan.stages[stage]
        earliest = {
            name: other for other, names in reversed(list(enumerate(self._plan.stages))) for name in names
        }
        with ExitStack() as restore:
            for name, other in earliest.items():
                if name not in own:
                    restore.callback(
                        self._model.set_submodule, name, module := self._model.get_submodule(name)
                    )
                    self._model.set_submodule(
                        name, PPMissingLayer(module, received.detach() if other < stage else None)
                    )
            if stage:
                first = next(m for m in map(self._model.get_submodule, own) if m in self._blocks)
                hook = first.register_forward_pre_hook(
                    lambda _, args, kwargs: with_hidden_input(args, kwargs, received),
                    prepend=True,
                    with_kwargs=True,
                )
                restore.callback(hook.remove)
            yield

    def _ending_early(self, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if self._running is None:
            raise RuntimeError(
                "this rank holds only some stages of the module; call it through Pipeline.step"
            )
        try:
            # Inside the root's hooks, so that FSDP finds all of its modules there.
            with self._only(*self._running):
                return forward(*args, **kwargs)
        except StageEnd as end:
            if end.loss is None:
                return end.hidden
            self._side_losses.append(end.loss.detach())
            return _AlsoBackward.apply(end.hidden, end.loss)


class _Part(nn.Module):
    """What torch's schedule calls. It shows no FSDP module, since all of a rank's stages share one."""

    def __init__(self, run: Callable[[Tensor, Tensor], Tensor]) -> None:
        super().__init__()
        self._run = run

    def forward(self, received: Tensor, index: Tensor) -> Tensor:
        return self._run(received, index)


class _AlsoBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: Tensor, loss: Tensor) -> Tensor:
        ctx.one = torch.ones_like(loss)
        return hidden.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor]:
        return gradient, ctx.one
