import torch

from hp_mesh import _compat


def test_a_span_shows_in_a_profile():
    with torch.profiler.profile() as profile, _compat.record_function_fast("hp::some"):
        pass
    assert "hp::some" in [event.name for event in profile.events()]


def test_norms_come_one_for_each_tensor():
    assert [float(norm) for norm in _compat.foreach_norm([torch.ones(4), torch.ones(3, 3)])] == [2, 3]


def test_the_cpu_says_whether_it_has_bf16():
    assert _compat.cpu_has_bf16() in (True, False)
