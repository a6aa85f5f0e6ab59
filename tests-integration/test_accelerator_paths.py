"""What only an accelerator does by default, asked for on a CPU, and the launches that a step may make."""

import os
import sys
from collections import Counter
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from hp_data import Packing, Sample
from hp_losses import chunked_head
from hp_mesh import traits_of
from hp_parallel import compiled
from hp_parallel.data_parallel import master_weights
from hp_testkit import oracle
from hp_testkit.ranks import run_ranks
from hp_text_sft import APP
from hp_trainer import Trainer
from hp_trainer.checkpoint import writer
from hp_trainer.config.reading import validate
from hp_trainer.memory import auto
from hp_trainer.runtime.process import allocator_defaults
from hp_trainer.runtime.watchdog import Watchdog
from hp_trainer.trainer.engine import default_engine
from hp_trainer.trainer.sharing import sharing_pays
from runs import assert_lora_matches_plain_peft, assert_matches_plain_loop, nested, train


def as_on_an_accelerator(patch):
    """Return an app with an accelerator's layers, head and gradient sums. Its blocks are left uncompiled."""
    patch.setattr(compiled, "compiler_works", lambda _: False)
    patch.setattr(master_weights, "_BATCHING", ("cpu",))
    patch.setattr(chunked_head, "_UNALIGNED_IS_SLOW", ("cpu",))
    patch.setattr(chunked_head, "_default_chunk_rows", lambda *_: 32)

    def engine(stage, plan, mesh, parallel, config):
        return default_engine(stage, plan, mesh, replace(parallel, compile_blocks=True), config)

    return replace(APP, engine=engine)


def train_so(config):
    with pytest.MonkeyPatch.context() as patch:
        train(config, app=as_on_an_accelerator(patch))


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [1, 2])
def test_an_odd_vocabulary_and_batched_sums_give_the_plain_result(config, chats, ranks):
    run_ranks(ranks, train_so, config)
    assert_matches_plain_loop(config, chats)


@pytest.mark.parametrize("recomputation", ["none", pytest.param("selective", marks=pytest.mark.slow)])
def test_lora_s_short_formula_gives_peft_s_result(config, chats, recomputation):
    config |= {"lora.rank": 4, "optimizer.lr": 0.1, "model.activation_checkpointing": recomputation}
    train_so(config)
    assert_lora_matches_plain_peft(config, chats)


class Launches(TorchDispatchMode):
    """It counts the operators that compute, and keeps the matmuls' tensors."""

    def __init__(self):
        super().__init__()
        self.counts, self.matmuls = Counter(), []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result, name = op(*args, **kwargs or {}), op.overloadpacket.__name__
        self.counts[name] += not op.is_view and "empty" not in name and name != "_unsafe_view"
        if name in ("mm", "addmm", "addmm_") and result.numel():
            self.matmuls.append([result, *args])
        return result


def one_step(config, chats, patch, layers):
    """Return the launches and the Python calls of a LoRA step of two micro-batches in bf16."""
    keys = {"model.name_or_path": layers, "lora.rank": 8, "training.precision": "bf16", "data.packing": False}
    trainer = Trainer(nested(keys), app=as_on_an_accelerator(patch))
    batch, calls = trainer.pack(trainer.encode([{"messages": chat} for chat in chats[:2]])), Counter()

    def step():
        trainer.forward_backward(batch)
        trainer.optimizer_step()

    step()
    with Launches() as launches:
        step()
    sys.setprofile(lambda _, event, __: calls.update([event]))
    try:
        step()
    finally:
        sys.setprofile(None)
    return launches, calls["call"]


def test_a_layer_s_launches_and_python_calls_do_not_creep_up(config, chats, models, monkeypatch):
    (two, few), (four, many) = (
        one_step(config, chats, monkeypatch, models(num_hidden_layers=n)) for n in (2, 4)
    )
    # These are for one layer and one micro-batch, before a compiler fuses anything.
    assert (four.counts.total() - two.counts.total()) / 4 <= 169
    assert (many - few) / 4 <= 500
    # The adapters' gradients and copies are handled together.
    assert all(four.counts[name] == two.counts[name] for name in ("add_", "copy_"))
    for matmul in two.matmuls:
        layouts = [(*t.shape, *t.stride()) for t in matmul if isinstance(t, torch.Tensor) and t.ndim == 2]
        assert not any(259 in layout for layout in layouts), layouts


def replicated_by_auto(config):
    with pytest.MonkeyPatch.context() as patch:
        real = auto.may_replicate
        patch.setattr(
            auto, "may_replicate", lambda s, d, c: real(s, replace(d, torch=torch.device("cuda")), c)
        )
        train(config)


@pytest.mark.slow
def test_auto_replicates_a_frozen_base_that_fits(config, chats, capfd):
    config |= {"lora.rank": 1, "optimizer.lr": 0.1, "model_integration.mode": "runtime"}
    run_ranks(2, replicated_by_auto, config)
    assert "each rank holds all weights" in "".join(capfd.readouterr())
    assert_lora_matches_plain_peft(config, chats)


def test_a_save_keeps_only_one_file_s_copies_and_pins_none(config, chats, tmp_path, monkeypatch):
    assert writer.Writer(tmp_path).per_thread_copy_ahead == 0
    monkeypatch.setattr(writer, "_FILE_BYTES", 1)
    train(config | {"training.stop_at_step": 1})
    (saved,) = (config["output_dir"] / "checkpoints").iterdir()
    assert len(list(saved.glob("*.distcp"))) == 3 * len(
        oracle.weights_of(oracle.load(config["model.name_or_path"]))
    )
    train(config)
    assert_matches_plain_loop(config, chats)


@pytest.mark.parametrize(
    ("common", "device", "pays"), [(30, "cuda", False), (900, "cuda", True), (30, "cpu", True)]
)
def test_an_accelerator_shares_prefixes_only_for_a_tenth_of_the_tokens(common, device, pays):
    ids = torch.randint(99, (4, 3000), dtype=torch.int32)
    ids[:, :common] = ids[0, :common].clone()
    samples = [Sample(own.numpy(), (torch.arange(3000) > 2000).float().numpy()) for own in ids]
    config = validate({"model": {"name_or_path": "m"}, "data": {"source": "d"}})
    assert (
        sharing_pays(samples, Packing(max_tokens=16384, min_shared=16), config, torch.device(device)) == pays
    )


def test_the_allocator_s_segments_grow_unless_the_user_has_settings(monkeypatch):
    for name in ("PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF"):
        monkeypatch.delenv(name, raising=False)
    with allocator_defaults():
        assert os.environ["PYTORCH_CUDA_ALLOC_CONF"] == "expandable_segments:True"
    monkeypatch.setenv("PYTORCH_ALLOC_CONF", "max_split_size_mb:64")
    with allocator_defaults():
        assert "PYTORCH_CUDA_ALLOC_CONF" not in os.environ


@pytest.mark.parametrize(("idle", "said"), [(True, "rank 0 stalled"), (False, "all ranks wait")])
def test_a_rank_behind_its_gpu_s_queue_is_not_named_as_the_stalled_one(idle, said, monkeypatch):
    mesh = SimpleNamespace(size=1, rank=0, device=torch.device("cuda"), on_first_rank=lambda make: make())
    mesh.traits = traits_of("cuda")
    monkeypatch.setattr(torch.cuda, "default_stream", lambda _: SimpleNamespace(query=lambda: idle))
    assert Watchdog(mesh, 1, owns_process=False)._describe_stall().startswith(said)
