from types import SimpleNamespace

import pytest
import torch

from hp_mesh import MeshError, World, choose_device


@pytest.fixture
def gpus(monkeypatch):
    def pretend(count):
        card = SimpleNamespace(name="Card", major=9, total_memory=80 << 30)
        monkeypatch.setattr(torch.cuda, "is_available", lambda: count > 0)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: count)
        monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: card)

    return pretend


def test_auto_takes_the_ranks_gpu_and_names_the_idle_ones(gpus):
    gpus(4)
    device = choose_device("auto", World(1, 2, 1, 2))
    assert (device.torch, device.fast_bf16) == (torch.device("cuda", 1), True)
    assert "--nproc 4" in device.note


def test_a_gpu_that_is_passed_over_is_named(gpus, monkeypatch):
    gpus(1)
    assert "leaves the GPU unused" in choose_device("cpu").note
    gpus(0)
    monkeypatch.setattr("shutil.which", lambda name: name)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert "CUDA_VISIBLE_DEVICES" in choose_device().note


@pytest.mark.parametrize(("count", "said"), [(0, "Use device=cpu"), (1, "Use --nproc 1")])
def test_missing_gpus_are_refused(count, said, gpus):
    gpus(count)
    with pytest.raises(MeshError, match=said):
        choose_device("cuda", World(0, 2, 0, 2))


def test_cpu_ranks_share_the_hosts_memory():
    assert choose_device("cpu", World(0, 4, 0, 4)).memory == choose_device("cpu", World()).memory // 4
