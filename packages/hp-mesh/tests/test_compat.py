import torch

from hp_mesh import Layout, MeshContext, _compat
from hp_testkit.ranks import run_ranks


def test_a_span_shows_in_a_profile():
    with torch.profiler.profile() as profile, _compat.record_function_fast("hp::some"):
        pass
    assert "hp::some" in [event.name for event in profile.events()]


def test_norms_come_one_for_each_tensor():
    assert [float(norm) for norm in _compat.foreach_norm([torch.ones(4), torch.ones(3, 3)])] == [2, 3]


def test_the_cpu_says_whether_it_has_bf16():
    assert _compat.cpu_has_bf16() in (True, False)


def parts_of(rank):
    return [torch.arange(6.0).view(2, 3).T + rank, torch.ones(0, 2), torch.ones(2, 0)]


def gathered():
    mesh, ops = MeshContext(Layout.fit(3), torch.device("cpu")), torch.ops._c10d_functional
    with torch.profiler.profile() as profile:
        begun = [
            ops.all_gather_into_tensor(part, 3, mesh.dp.group.group_name) for part in parts_of(mesh.rank)
        ]
        wholes = [ops.wait_tensor(whole).clone() for whole in begun]
    return wholes, {event.name for event in profile.events() if event.name.startswith("c10d::")}


def test_a_functional_all_gather_is_whole_and_not_coalesced():
    expected = [torch.cat(parts) for parts in zip(*map(parts_of, range(3)), strict=True)]
    for wholes, calls in run_ranks(3, gathered):
        torch.testing.assert_close(wholes, expected, rtol=0, atol=0)
        assert calls == {"c10d::_allgather_base_"}
