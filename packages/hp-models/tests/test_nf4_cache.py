"""A model is quantized once, and the cache never changes its weights."""

import os

import pytest
import torch
from safetensors.torch import load_file, save_file

from hp_kernels import FourBit
from hp_models import ModelSource, PretrainedLoader
from hp_testkit.tiny import save_tiny, tiny_model

NAMES = [f"model.layers.{layer}.mlp.up_proj.weight" for layer in (0, 1)]


@pytest.fixture
def load(tmp_path, monkeypatch):
    """Return a folder's packed weights, and how many had to be quantized."""
    monkeypatch.setenv("HP_CACHE", str(tmp_path / "cache"))
    calls, real = [], FourBit.encode
    monkeypatch.setattr(FourBit, "encode", lambda *given: calls.append(1) or real(*given))

    def packed(folder):
        calls.clear()
        model, found = tiny_model("llama"), {}
        loader = PretrainedLoader(ModelSource(str(folder)), model, to_nf4=NAMES)
        loader.load(found.__setitem__, packed=NAMES, buffers_of=model)
        return torch.cat([found[name] for name in NAMES]).tolist(), len(calls)

    return packed


def test_a_damaged_file_is_made_again(load, tmp_path):
    first, count = load(model := save_tiny(tmp_path / "model", "llama"))
    assert (count, load(model)) == (2, (first, 0))
    one, other = tmp_path.glob("cache/nf4/*/*")
    one.write_bytes(bytes([one.read_bytes()[0] ^ 1]) + one.read_bytes()[1:])
    other.write_bytes(b"")
    assert [load(model), load(model)] == [(first, 2), (first, 0)]


def test_other_weights_of_the_same_size_and_time_are_not_mistaken(load, tmp_path):
    first, _ = load(model := save_tiny(tmp_path / "model", "llama"))
    before = (file := model / "model.safetensors").stat()
    save_file({name: -value for name, value in load_file(file).items()}, file, {"format": "pt"})
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))
    second, count = load(model)
    assert second != first and count == 2


def test_the_two_models_that_were_used_last_are_kept(load, tmp_path):
    a, b, c = (save_tiny(tmp_path / name, "llama") for name in "abc")
    assert [load(model)[1] for model in (a, b, a, c, a, b)] == [2, 2, 0, 2, 0, 2]
