"""How often a step waits for the device, and how many collectives it runs. Neither may creep up."""

from collections import Counter
from contextlib import contextmanager
from dataclasses import replace

import pytest
import torch
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.weak import WeakIdKeyDictionary

from hp_mesh import local_part
from hp_testkit import oracle
from hp_testkit.ranks import run_ranks
from hp_text_sft import APP
from hp_trainer.run.callbacks.resources import Profiling
from hp_trainer.trainer.engine import default_engine
from runs import sizes, train

LAYERS, MICRO_BATCHES = 2, 2
COLLECTIVES = ("allgather", "allreduce", "reducescatter", "alltoall", "broadcast", "barrier", "send", "recv")


class Traffic(TorchDispatchMode):
    """A CPU has no other side, so here a tensor is on the device if it was sent there or comes from one."""

    def __init__(self):
        super().__init__()
        self.counts, self._on_device = Counter(), WeakIdKeyDictionary()

    def place(self, tensors):
        for tensor in tree_leaves(tensors):
            if isinstance(tensor, torch.Tensor):
                self._on_device[tensor.untyped_storage()] = True
        return tensors

    def holds(self, tensors):
        plain = (t for t in tree_leaves(tensors) if type(t) in (torch.Tensor, torch.nn.Parameter))
        return any(tensor.untyped_storage() in self._on_device for tensor in plain)

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if DTensor in types:
            return NotImplemented
        if op.namespace == "hp":
            with self:  # to see inside
                return op.redispatch(torch.DispatchKeySet(torch.DispatchKey.CPU), *args, **kwargs or {})
        result, name = op(*args, **kwargs or {}), op.name().replace("_", "")
        if "c10d" in op.namespace:
            self.counts.update(kind for kind in COLLECTIVES if kind in name)
        if self.holds((args, kwargs)):
            reads = torch.Tag.data_dependent_output in op.tags or torch.Tag.dynamic_output_shape in op.tags
            if op is torch.ops.aten.index.Tensor:
                reads = any(at is not None and at.dtype == torch.bool and self.holds(at) for at in args[1])
            self.counts.update(["read"] * reads)
            self.place((result, args[0] if op._schema.is_mutable else ()))
        return result

    @contextmanager
    def watching(self, device):
        """Also the methods that on a CPU reach no operator."""
        to = torch.Tensor.to

        def reading(method):
            def read(tensor):
                if self.holds(tensor):
                    self.counts["read"] += 1
                    tensor = tensor.clone()
                    del self._on_device[tensor.untyped_storage()]
                return method(tensor)

            return read

        def sending(tensor, *args, **kwargs):
            moved = to(tensor, *args, **kwargs)
            return (
                self.place(moved.clone()) if args and args[0] is device and not self.holds(moved) else moved
            )

        with pytest.MonkeyPatch.context() as patch, self:
            for name in ("cpu", "tolist", "numpy"):
                patch.setattr(torch.Tensor, name, reading(getattr(torch.Tensor, name)))
            patch.setattr(torch.Tensor, "to", sending)
            yield


def second_step(config, hook=None):
    traffic, around, devices = Traffic(), Profiling.around_step, []

    def engine(stage, plan, mesh, *settings):
        made = default_engine(stage, plan, mesh, *settings)
        traffic.place([local_part(p) for p in (*stage.parameters(), *made.weights.trainable.values())])
        devices.append(mesh.device)
        if hook:
            stage.blocks[0].register_forward_hook(hook)
        return made

    @contextmanager
    def counted(profiling, step):
        with around(profiling, step), traffic.watching(devices[-1]):
            traffic.counts.clear()
            yield
        found.update(traffic.counts)

    with pytest.MonkeyPatch.context() as patch:
        found = {}
        patch.setattr(
            Profiling, "around_step", lambda own, step: (counted if step.number == 2 else around)(own, step)
        )
        train(config, app=replace(APP, engine=engine))
    return found


@pytest.fixture
def config(config, tmp_path):
    """Equal records, each a micro-batch."""
    chats = [
        [{"role": role, "content": letter * 9} for role in ("user", "assistant")] for letter in "abcdefghijkl"
    ]
    return config | {
        "data.source": oracle.write_chats(tmp_path / "equal.jsonl", chats),
        "data.packing": False,
        "training.global_batch_size": MICRO_BATCHES,
        "training.stop_at_step": 3,
    }


FSDP = {"training.global_batch_size": 2 * MICRO_BATCHES}
UNITS = LAYERS + 1


@pytest.mark.parametrize(
    ("ranks", "keys", "collectives"),
    [
        pytest.param(1, {}, {}, id="one"),
        # Where they fit, weights are gathered and gradients reduced once a step, on a CPU by exchanges.
        pytest.param(2, FSDP, {"alltoall": 2 * UNITS, "allreduce": 1}, id="fsdp"),
        # Two sums a layer and the embedding's, forward and backward; then the norms' gradients.
        pytest.param(
            2,
            sizes(tp=2),
            {"allreduce": MICRO_BATCHES * 2 * (2 * LAYERS + 1) + 1 + 1, "allgather": MICRO_BATCHES},
            id="tp",
        ),
        pytest.param(
            2,
            FSDP | {"fsdp_config.reshard_after_forward": True, "optimizer.name": "muon"},
            {"alltoall": MICRO_BATCHES * (UNITS + LAYERS) + UNITS + 2, "allreduce": 1},
            id="resharding-muon",
            marks=pytest.mark.slow,
        ),
    ],
)
def test_a_dense_step_reads_once_and_runs_these_collectives(ranks, keys, collectives, config):
    found = [second_step(config | keys)] if ranks == 1 else run_ranks(ranks, second_step, config | keys)
    assert found == [{"read": 1} | collectives] * ranks


def test_a_read_inside_the_model_is_counted(config):
    def peek(_, __, hidden):
        hidden.sum().item(), hidden.tolist(), hidden[hidden > 0]

    assert second_step(config, peek) == {"read": 1 + 3 * MICRO_BATCHES}
