import pytest
import torch
import torch.distributed as dist
from hypothesis import given
from hypothesis import strategies as st
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

from hp_mesh import Axis, Layout, MeshContext, MeshError, gradient_norm
from hp_testkit.ranks import run_ranks

CPU = torch.device("cpu")


def test_one_process_needs_no_group():
    mesh = MeshContext(Layout.fit(1), CPU)
    assert mesh.tp == mesh.dp_cp == Axis()
    parameter = torch.zeros(2, requires_grad=True)
    parameter.grad = torch.tensor([3.0, 4.0])
    assert gradient_norm([parameter], mesh, also_sum={"loss": torch.tensor(2.0)}) == (5.0, {"loss": 2.0})
    assert not dist.is_initialized()


def test_by_default_weights_and_experts_are_sharded_over_all_that_is_left():
    assert Layout.fit(32, tp=2, cp=2, pp=2, ep=4) == Layout(dp_shard=8, tp=2, cp=2, pp=2, ep=4, edp_shard=4)
    hybrid = Layout.fit(16, ep=2, dp_shard=4)
    assert (hybrid.dp_replicate, hybrid.edp_shard, hybrid.dp) == (4, 2, 16)


@pytest.mark.parametrize(
    ("sizes", "said"),
    [
        ({"tp": 4}, "Start 4 ranks or a multiple .* or use tp_size=2"),
        ({"tp": 2, "pp": 2}, "pp_size=2 x tp_size=2 does not divide"),
        ({"dp_shard": 4}, "Use one of 1, 2, 3, 6"),
        ({"pp": 2, "ep": 2}, "Use one of 1, 3"),
        ({"ep": 2, "edp_shard": 2}, "edp_shard_size=2"),
        ({"cp": 0}, "1 or more"),
    ],
)
def test_sizes_that_do_not_fit_get_ones_that_would(sizes, said):
    with pytest.raises(MeshError, match=said):
        Layout.fit(6, **sizes)


@given(count=st.integers(0, 30), size=st.integers(1, 7))
def test_shares_are_those_of_tensor_split(count, size):
    shares = [list(Axis(size, rank).share(count)) for rank in range(size)]
    assert shares == [part.tolist() for part in torch.arange(count).tensor_split(size)]


def members():
    mesh = MeshContext(Layout.fit(8, tp=2, cp=2, pp=2, ep=2), CPU)
    found = {"fsdp": mesh.fsdp_mesh.mesh.tolist(), "experts": mesh.expert_mesh.mesh.tolist()}
    for name in ("tp", "cp", "pp", "dp", "ep", "dp_cp"):
        axis = getattr(mesh, name)
        found[name] = [None] * axis.size
        dist.all_gather_object(found[name], mesh.rank, axis.group)
        assert found[name][axis.rank] == mesh.rank
        assert mesh.sub_mesh(axis).mesh.tolist() == found[name]
    return found


def test_each_axis_joins_the_ranks_that_differ_only_along_it():
    assert run_ranks(8, members)[5] == {
        **{"tp": [4, 5], "cp": [5, 7], "pp": [1, 5], "dp": [5], "dp_cp": [5, 7], "fsdp": [5, 7]},
        **{"ep": [4, 5], "experts": [5, 7]},
    }


def norm_under_hsdp():
    mesh = MeshContext(Layout.fit(4, dp_shard=2), CPU)
    gradients = [torch.randn(5, 3), torch.randn(1), torch.randn(7)]
    spread = [distribute_tensor(whole, mesh.fsdp_mesh, [Replicate(), Shard(0)]) for whole in gradients[:2]]
    parameters = [torch.zeros_like(gradient, requires_grad=True) for gradient in (*spread, gradients[2])]
    for parameter, gradient in zip(parameters, (*spread, gradients[2]), strict=True):
        parameter.grad = gradient
    norm, sums = gradient_norm(parameters, mesh, also_sum={"ranks": torch.ones(())})
    assert norm == pytest.approx(torch.nn.utils.get_total_norm(gradients).item())
    assert sums == {"ranks": 4}
    with pytest.raises(ZeroDivisionError):
        mesh.on_first_rank(lambda: 1 / 0)


def test_the_norm_counts_each_element_once_and_rank_0s_error_reaches_all():
    run_ranks(4, norm_under_hsdp)
