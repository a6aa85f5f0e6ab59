"""Each private name of torch still behaves as hp-trainer needs."""

import pickle

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp

from hp_trainer import _compat
from hp_trainer.checkpoint.index import SafeReader


def test_a_backward_pass_is_told_from_a_forward_one():
    seen, x = [_compat.in_backward()], torch.ones((), requires_grad=True)
    x.register_hook(lambda _: seen.append(_compat.in_backward()))
    x.backward()
    assert seen == [False, True]


def test_a_dispatch_mode_sees_the_named_operators_unless_it_is_turned_off():
    seen = []

    class Watch(_compat.TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            seen.append(func)
            return func(*args, **kwargs or {})

    x = torch.ones(1)
    with Watch():
        x.item()
        with _compat.without_dispatch_modes():
            _compat.foreach_div_([x], 2)
    assert [func.overloadpacket for func in seen] == [_compat.ITEM] and x == 0.5
    assert [argument.name for argument in _compat.schema_of(_compat.UNSAFE_VIEW).arguments] == [
        "self",
        "size",
    ]
    assert _compat.GROUPED_MM.overloads()


def test_fake_tensors_are_made_from_meta_ones():
    mode = _compat.FakeTensorMode()
    fake = _compat.FakeTensor(mode, torch.empty(3, device="meta"), torch.device("cpu"))
    assert fake.is_cpu and _compat.active_fake_mode() is None
    with _compat.in_kernel_invocation_manager(mode):
        assert fake.is_meta
    with mode:
        assert _compat.active_fake_mode() is mode and _compat.tree_leaves({"a": [fake]})[0] is fake


def test_the_fake_process_group_opens_and_has_a_store():
    dist.init_process_group("fake", store=_compat.fake_store(), rank=3, world_size=8)
    try:
        assert dist.get_rank() == 3 and isinstance(_compat.default_store(), dist.Store)
    finally:
        dist.destroy_process_group()


def test_the_safe_reader_knows_every_class_in_torchs_index(tmp_path):
    dcp.save({"weight": torch.ones(2)}, checkpoint_id=tmp_path, no_dist=True)
    expected = pickle.loads((tmp_path / ".metadata").read_bytes())
    assert SafeReader(tmp_path).read_metadata().storage_data == expected.storage_data
