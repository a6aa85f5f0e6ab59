"""Running an unchanged module's stages under one of torch's pipeline schedules."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from hp_mesh import MeshContext
from hp_parallel.data_parallel.parameters import Weights
from hp_parallel.pipeline.stages import PPMissingLayer, StageEnd
from hp_parallel.pipeline.zero_bubble import DeferredWeightGradients
from hp_parallel.plan.plan import Plan
from hp_parallel.wrapping import with_hidden_input, wrap_forward


class Pipeline:
    """Runs a step's micro-batches through a module that `distribute` has laid out by a plan with stages."""

    def __init__(
        self,
        module: nn.Module,
        blocks: Sequence[nn.Module],
        weights: Weights,
        plan: Plan,
        mesh: MeshContext,
        *,
        names_from: nn.Module | None = None,
    ) -> None:
        self._model = module if names_from is None else names_from
        self._weights, self._plan, self._mesh = weights, plan, mesh
        self._blocks, self._auxiliary_losses = set(blocks), list[Tensor]()
        self._deferred = DeferredWeightGradients(blocks) if plan.schedule == "zero_bubble" else None
        self._running: tuple[int, Tensor] | None = None  # These are the stage and its input.
        wrap_forward(module, self._run_until_stage_end)

    @property
    def count_multiple(self) -> int:
        """A step's number of micro-batches must be a multiple of this, and at least `pp`."""
        return 1 if self._plan.schedule == "1f1b" else self._mesh.pp.size

    def step(self, run: Callable[[int], Any], count: int, hidden: Tensor) -> Tensor:
        """Run forward, and backward unless gradients are off. Return this rank's sum of `StageEnd.loss`.

        `run(index)` calls the module on a micro-batch. On the last stage it returns the loss; elsewhere
        the module's output is the hidden state, which it returns as it is. `hidden` has the shape and
        type of that state, the same for all `count` micro-batches. `finish_gradients` comes after.
        """
        # This is slow to import, and most runs have no pipeline.
        from torch.distributed import pipelining

        total, pp, device = len(self._plan.stages), self._mesh.pp, self._mesh.device
        with_grad = torch.is_grad_enabled()
        state = torch.empty_like(hidden, device="meta", requires_grad=with_grad)
        indices, loss = torch.arange(count), torch.empty((), device="meta", requires_grad=with_grad)
        stages = [
            pipelining.PipelineStage(
                _StageModule(partial(self._run_stage, index, run, state)),
                index,
                total,
                device,
                input_args=state if index else indices[:1],
                output_args=state if index < total - 1 else loss,
                group=pp.group,
                dw_builder=partial(self._deferred.take_pending, self._weights.after_backward)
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
        run_schedule = schedule.step if with_grad else schedule.eval
        run_schedule(*first, target=indices, index=indices, return_outputs=False)
        found, self._auxiliary_losses = self._auxiliary_losses, []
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
        if output.requires_grad:
            return output.contiguous()
        # A frozen first stage has nothing to train, but takes part in the backward all the same.
        return output.clone().requires_grad_(state.requires_grad)

    @contextmanager
    def _only_stage(self, stage: int, received: Tensor) -> Iterator[None]:
        """Hide the modules of all other stages, this rank's own too."""
        own = self._plan.stages[stage]
        earliest = {
            name: other for other, names in reversed(list(enumerate(self._plan.stages))) for name in names
        }
        with ExitStack() as restore:
            for name, other in earliest.items():
                if name not in own:
                    module = self._model.get_submodule(name)
                    restore.callback(self._model.set_submodule, name, module)
                    stand_in = PPMissingLayer(module, received.detach() if other < stage else None)
                    self._model.set_submodule(name, stand_in)
            if stage:
                first = next(m for m in map(self._model.get_submodule, own) if m in self._blocks)
                hook = first.register_forward_pre_hook(
                    lambda _, args, kwargs: with_hidden_input(args, kwargs, received),
                    prepend=True,
                    with_kwargs=True,
                )
                restore.callback(hook.remove)
            yield

    def _run_until_stage_end(self, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if self._running is None:
            raise RuntimeError(
                "this rank holds only some stages of the module; call it through Pipeline.step"
            )
        try:
            # This is inside the root's hooks, so that FSDP finds all of its modules there.
            with self._only_stage(*self._running):
                return forward(*args, **kwargs)
        except StageEnd as end:
            if end.loss is None:
                return end.hidden
            self._auxiliary_losses.append(end.loss.detach())
            return _AttachLoss.apply(end.hidden, end.loss)


class _StageModule(nn.Module):
    """The module that torch's schedule calls. It hides FSDP, since a rank's stages share one FSDP root."""

    def __init__(self, run: Callable[[Tensor, Tensor], Tensor]) -> None:
        super().__init__()
        self._run = run

    def forward(self, received: Tensor, index: Tensor) -> Tensor:
        return self._run(received, index)


class _AttachLoss(torch.autograd.Function):
    """Passes the hidden state on, and starts an auxiliary loss's backward together with that state's."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, loss: Tensor) -> Tensor:
        ctx.one = torch.ones_like(loss)
        return hidden.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor]:
        return gradient, ctx.one
