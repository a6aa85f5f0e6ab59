import shutil
import sys

import pytest
import torch

from hp_mesh import Kernels

pytestmark = pytest.mark.skipif(sys.platform != "linux" or not shutil.which("g++"), reason="needs g++")

SOURCE = """
#include "hp_vectors.h"
extern "C" int powers(const float* x, float* wide, bf16* narrow, i64 count, double factor) {
  for (i64 at = 0; at < count; at += LANES) {
    store(wide + at, power_of_two(load(x + at, count - at) * (float)factor), count - at);
    if (narrow) store(narrow + at, load(x + at, count - at), count - at);
  }
  return 7;
}
"""


@pytest.fixture
def source(tmp_path, monkeypatch):
    monkeypatch.setenv("HP_CACHE", str(tmp_path / "a cache"))
    (path := tmp_path / "some.cpp").write_text(SOURCE)
    return path


def test_powers_and_rounding_are_torchs_and_touch_nothing_beyond(source):
    ties = [1 + 2**-8, 1 + 3 * 2**-8]
    x = torch.cat(
        [torch.linspace(-63, 63, 10_001), torch.tensor([*ties, -torch.inf, torch.inf, torch.nan, -200])]
    )
    wide, narrow = torch.ones(len(x) + 16), torch.ones(len(x) + 16, dtype=torch.bfloat16)
    assert Kernels(source)("powers", x, wide, narrow, len(x), 2.0) == 7
    exact = (2 * x.double()).exp2().float()
    torch.testing.assert_close(wide[:-16], exact, rtol=2e-7, atol=0, equal_nan=True)
    torch.testing.assert_close(narrow[:-16], x.bfloat16(), rtol=0, atol=0, equal_nan=True)
    assert (wide[-16:] == 1).all() and (narrow[-16:] == 1).all()


def test_the_cache_serves_without_a_compiler_until_the_source_changes(source, monkeypatch):
    assert Kernels(source).fault is None
    monkeypatch.setenv("CXX", "no-such-compiler")
    assert Kernels(source).fault is None
    source.write_text(SOURCE + "// changed")
    assert "there is no no-such-compiler" in Kernels(source).fault
    with pytest.raises(RuntimeError, match="name a C"):
        Kernels(source)("powers")


def test_a_damaged_library_is_built_again(source, tmp_path, monkeypatch):
    assert Kernels(source).fault is None
    (built,) = (tmp_path / "a cache" / "kernels").iterdir()
    (other := tmp_path / "other" / "kernels").mkdir(parents=True)
    (other / built.name).write_bytes(built.read_bytes()[:5000])
    monkeypatch.setenv("HP_CACHE", str(other.parent))
    assert Kernels(source)("powers", None, None, None, 0, 1.0) == 7


def test_a_compiler_that_runs_out_of_memory_is_tried_again(source, tmp_path, monkeypatch):
    (starved := tmp_path / "cxx").write_text("#!/bin/sh\necho 'cc1plus: out of memory' >&2\nexit 1\n")
    starved.chmod(0o755)
    monkeypatch.setenv("CXX", str(starved))
    kernels = Kernels(source)
    with pytest.raises(MemoryError):
        kernels("powers")
    monkeypatch.delenv("CXX")
    assert kernels.fault is None


def test_a_compilers_error_and_an_unusable_cache_are_faults(source, monkeypatch):
    source.write_text("nonsense")
    assert "error" in Kernels(source).fault
    monkeypatch.setenv("HP_CACHE", str(source))
    assert "HP_CACHE" in Kernels(source).fault
