"""Muon on any layout. The momentum is sharded like its parameter, and one rank orthogonalises each matrix."""

import math
from collections.abc import Mapping, Sequence
from functools import cached_property
from itertools import pairwise, zip_longest
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn

from hp_mesh import MeshContext, local_part
from hp_parallel.data_parallel.parameters import Weights
from hp_parallel.plan.styles import is_expert_weight

# All as in torch.optim.Muon.
_MOMENTUM, _STEPS, _COEFFICIENTS, _SMALLEST_NORM = 0.95, 5, (3.4445, -4.7750, 2.0315), 1e-7
# What a rank orthogonalises between two exchanges, unless one matrix is larger.
_ELEMENTS_A_ROUND = 1 << 26

Box = tuple[range, ...]


def hidden_matrices(model: nn.Module, head: nn.Module | None) -> set[nn.Parameter]:
    """Return the weights that map one hidden vector to another: no embedding, head, norm or convolution."""
    found, ends = set[nn.Parameter](), set(head.parameters() if head else ())
    for prefix, module in model.named_modules():
        if isinstance(module, nn.Embedding):
            ends.update(module.parameters())
        for key, parameter in module.named_parameters(recurse=False):
            single = parameter.ndim == 2 and key == "weight" and "Norm" not in type(module).__name__
            stacked = is_expert_weight(f"{prefix}.{key}", parameter)
            if (single or stacked) and min(parameter.shape[-2:]) > 1:
                found.add(parameter)
    return found - ends


def orthogonalised(matrices: Tensor) -> Tensor:
    """Run Newton-Schulz on each matrix of [..., rows, columns], which brings its singular values near 1."""
    tall, (a, b, c) = matrices.shape[-2] > matrices.shape[-1], _COEFFICIENTS
    x = matrices.reshape(-1, *matrices.shape[-2:])
    x = x.mT if tall else x
    # By rows first: a CPU sums one long vector nearly in order, which loses digits.
    norms = torch.linalg.vector_norm(x, dim=2, keepdim=True, dtype=torch.float32).norm(dim=1, keepdim=True)
    x = x / norms.clamp_min(_SMALLEST_NORM).to(x.dtype)
    for _ in range(_STEPS):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return (x.mT if tall else x).reshape(matrices.shape)


class _Part(NamedTuple):
    rank: int  # that holds it
    owned: bool  # False: a copy, which only receives
    piece: int  # of that rank's
    in_piece: tuple[slice, ...]
    in_task: tuple[slice, ...]
    size: int


class _Task(NamedTuple):
    """One rank's unit of work, which is a matrix or a run of experts' matrices."""

    name: str
    shape: tuple[int, ...]
    worker: int
    parts: list[_Part]


class Muon:
    """The Muon optimizer over shards. It orthogonalises and communicates in `dtype`."""

    def __init__(self, weights: Weights, names: Sequence[str], mesh: MeshContext, dtype: torch.dtype) -> None:
        self._weights, self._names, self._mesh, self._dtype = weights, names, mesh, dtype
        self.moments = {
            name: [torch.zeros_like(local_part(weights.trainable[name]))]
            for name in names
            if name in weights.trainable
        }

    @torch.no_grad()
    def step(self, rates: Mapping[str, tuple[float, float]], divide_gradients_by: float) -> None:
        """Update the parameters, given each one's learning rate and weight decay. Every rank calls this."""
        for tasks in self._rounds:
            mine = [(task, part) for task in tasks for part in task.parts if part.rank == self._mesh.rank]
            mine.sort(key=lambda held: held[0].worker)
            wholes = [
                (task, torch.empty(task.shape, dtype=self._dtype, device=self._mesh.device))
                for task in tasks
                if task.worker == self._mesh.rank
            ]
            theirs = [(part, whole[part.in_task]) for task, whole in wholes for part in task.parts]
            theirs.sort(key=lambda served: served[0].rank)

            directions = [(t.worker, self._advance(t.name, p, divide_gradients_by)) for t, p in mine]
            owned = [direction for direction, (_, part) in zip(directions, mine, strict=True) if part.owned]
            slots = [(part.rank, slot) for part, slot in theirs if part.owned]
            arrived = self._exchange(owned, [(rank, slot.numel()) for rank, slot in slots])
            for (_, slot), values in zip(slots, arrived, strict=True):
                slot.copy_(values.view(slot.shape))
            for _, whole in wholes:
                whole.copy_(orthogonalised(whole))
            updates = self._exchange(
                [(part.rank, slot) for part, slot in theirs], [(t.worker, part.size) for t, part in mine]
            )

            for (task, part), update in zip(mine, updates, strict=True):
                values, (lr, decay) = self._view(task.name, part), rates[task.name]
                if decay:
                    values.mul_(1 - lr * decay)
                # An update as large as AdamW's, so that one learning rate serves both.
                size = 0.2 * math.sqrt(max(task.shape[-2:]))
                values.add_(update.view(values.shape).to(values.device), alpha=-lr * size)

    def _view(self, name: str, part: _Part, like: Tensor | None = None) -> Tensor:
        return self._weights.pieces(name, like)[part.piece].values[part.in_piece]

    def _advance(self, name: str, part: _Part, divisor: float) -> Tensor:
        """Move a part's momentum on, and return Nesterov's direction."""
        momentum = self._view(name, part, self.moments[name][0])
        gradient = self._view(name, part, self._weights.trainable[name].grad) / divisor
        return gradient.lerp_(momentum.lerp_(gradient, 1 - _MOMENTUM), _MOMENTUM).to(self._dtype)

    def _exchange(
        self, sent: Sequence[tuple[int, Tensor]], expected: Sequence[tuple[int, int]]
    ) -> Sequence[Tensor]:
        """Send each (rank, tensor), and receive each (rank, size). Both are sorted by rank."""
        mesh = self._mesh
        if mesh.size == 1:
            return [tensor.contiguous() for _, tensor in sent]
        leaving, coming = [0] * mesh.size, [0] * mesh.size
        for rank, tensor in sent:
            leaving[rank] += tensor.numel()
        for rank, size in expected:
            coming[rank] += size
        out, back = (torch.empty(sum(n), dtype=self._dtype, device=mesh.device) for n in (leaving, coming))
        for (_, tensor), slot in zip(sent, out.split([tensor.numel() for _, tensor in sent]), strict=True):
            slot.view(tensor.shape).copy_(tensor)
        dist.all_to_all_single(back, out, coming, leaving)
        return list(back.split([size for _, size in expected]))

    @cached_property
    def _rounds(self) -> list[list[_Task]]:
        """The tasks of each exchange, the same on every rank. Each goes to its least busy holder."""
        weights, mesh = self._weights, self._mesh
        everyones = mesh.gather_objects(
            {
                name: (weights.owns(name), [_box(at, values.shape) for at, values in weights.pieces(name)])
                for name in self.moments
            }
        )
        work, room = [0] * mesh.size, [0] * mesh.size
        queues: list[list[list[_Task]]] = [[] for _ in range(mesh.size)]
        for name in self._names:
            held = [
                (rank, theirs[name][0], index, box)
                for rank, theirs in enumerate(everyones)
                if name in theirs
                for index, box in enumerate(theirs[name][1])
            ]
            for task in _tasks_of(weights.shapes[name], [box for *_, box in held]):
                parts = [part for holding in held if (part := _overlap(task, *holding))]
                shape = tuple(map(len, task))
                worker, size = min((part.rank for part in parts), key=work.__getitem__), math.prod(shape)
                if size > room[worker]:
                    queues[worker].append([])
                    room[worker] = _ELEMENTS_A_ROUND
                queues[worker][-1].append(_Task(name, shape, worker, parts))
                work[worker], room[worker] = work[worker] + size * min(shape[-2:]), room[worker] - size
        return [[task for tasks in turn for task in tasks or ()] for turn in zip_longest(*queues)]


def _box(offsets: Sequence[int], shape: Sequence[int]) -> Box:
    return tuple(range(at, at + size) for at, size in zip(offsets, shape, strict=True))


def _tasks_of(shape: torch.Size, held: Sequence[Box]) -> list[Box]:
    """Split a stack of experts where the ranks' shards end, so that whole experts stay on their rank."""
    whole = _box([0] * len(shape), shape)
    if len(shape) == 2:
        return [whole]
    at_once = max(_ELEMENTS_A_ROUND // shape[1:].numel(), 1)
    edges = {*range(0, shape[0], at_once), *(box[0].start for box in held), shape[0]}
    return [(range(*run), *whole[1:]) for run in pairwise(sorted(edges))]


def _overlap(task: Box, rank: int, owned: bool, piece: int, box: Box) -> _Part | None:
    both = [range(max(a.start, b.start), min(a.stop, b.stop)) for a, b in zip(box, task, strict=True)]

    def within(outer: Box) -> tuple[slice, ...]:
        return tuple(slice(a.start - b.start, a.stop - b.start) for a, b in zip(both, outer, strict=True))

    size = math.prod(map(len, both))
    return _Part(rank, owned, piece, within(box), within(task), size) if size else None
