import warnings

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from test_fused_head import fuse_on_cpu

from hp_kernels import SelfCheck
from hp_kernels.attention import tiled, varlen
from hp_kernels.cpu import tokenwise
from hp_kernels.cross_entropy import op as cross_entropy
from hp_mesh import Layout, MeshContext
from hp_models import ExecutionPath, ModelWithLoss
from hp_testkit.ranks import run_ranks
from hp_testkit.tiny import tiny_model

CPU = torch.device("cpu")


def loss_of(model):
    ids, positions = torch.arange(3, 43), torch.arange(40)
    inputs = model.prepare(ids, positions, torch.tensor([0, 40]), positions[:-1], ids[1:], torch.ones(39))
    return model(inputs).total.item()


def _with_broken_kernels_on_rank_1():
    patch, calls = pytest.MonkeyPatch(), []
    fuse_on_cpu(patch)
    kernels = [
        (tiled, "forward"),
        (tokenwise, "_cpp_rms_norm"),
        (F, "grouped_mm"),
        (cross_entropy, "_run_compiled"),
    ]
    for owner, name in kernels:
        real = getattr(owner, name)

        def kernel(*args, real=real, **kwargs):
            calls.append(real)
            if dist.get_rank() == 1:
                raise RuntimeError(f"{real.__name__} is broken")
            return real(*args, **kwargs)

        patch.setattr(owner, name, kernel)
    path = ExecutionPath()
    model = ModelWithLoss(tiny_model("mixtral"), path)
    model.model.set_attn_implementation(path.attention)
    with warnings.catch_warnings(record=True, action="always") as caught:
        model.check_kernels(CPU, torch.float32, mesh=MeshContext(Layout.fit(2), CPU))
        model.fuse()
        assert len(set(calls)) == len(kernels)
        calls.clear()
        # Only one rank has a micro-batch, so a collective inside an operator would hang.
        loss = loss_of(model) if dist.get_rank() == 0 else None
    assert not calls
    return [str(warning.message) for warning in caught], loss


def test_a_kernel_that_fails_on_one_rank_is_off_on_both():
    if tiled.KERNELS.fault:
        assert "there is no" in tiled.KERNELS.fault or "Linux" in tiled.KERNELS.fault
        pytest.skip("needs a C++ compiler")
    (said, loss), (also_said, _) = run_ranks(2, _with_broken_kernels_on_rank_1)
    assert said == also_said
    assert [message.partition(": on rank 1, ")[2] for message in said] == [
        f"{name} is broken" for name in ("grouped_mm", "_cpp_rms_norm", "forward", "_run_compiled")
    ]
    ids = torch.arange(3, 43)[None]
    assert loss == pytest.approx(39 * tiny_model("mixtral")(input_ids=ids, labels=ids).loss.item(), rel=1e-6)


@pytest.mark.parametrize("family", ["mistral", "deepseek_v3"])
def test_the_checks_foresee_the_sizes_that_attention_gets(family, monkeypatch):
    tried = []
    checks = {w: SelfCheck(None, lambda *case, w=w: tried.append((w, *case)) or 1 / 0) for w in (False, True)}
    monkeypatch.setattr(tiled, "takes", lambda *_: False)
    monkeypatch.setattr(varlen, "takes", lambda *_: True)
    monkeypatch.setattr(varlen, "CHECKS", checks)
    model = ModelWithLoss(tiny_model(family), ExecutionPath())
    model.model.set_attn_implementation(model.path.attention)
    loss_of(model)
    on_first_use = set(tried)
    checks |= {w: SelfCheck(None, lambda *case, w=w: tried.append((w, *case))) for w in (False, True)}
    tried.clear()
    model.check_kernels(CPU, torch.float32)
    assert on_first_use and on_first_use <= set(tried)
