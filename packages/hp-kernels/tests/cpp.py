"""What the tests of the C++ kernels share."""

import os
import shutil
import sys

import pytest

from hp_kernels import SelfCheck
from hp_mesh import Kernels


def need_a_compiler():
    """Only a machine without a compiler skips. With one, a kernel that does not build fails its test."""
    names = [os.environ["CXX"]] if os.environ.get("CXX") else ["g++", "c++", "clang++"]
    if sys.platform != "linux" or not any(map(shutil.which, names)):
        pytest.skip("needs Linux and a C++ compiler")


def with_lanes(kernels, lanes, folder):
    """A compiler makes wide vectors of narrow ones, so every CPU's code runs on this one."""
    need_a_compiler()
    source = folder / kernels._source.name
    source.write_text(f"#define LANES {lanes}\n{kernels._source.read_text()}")
    built = Kernels(source)
    assert built.fault is None
    return built


def untried(check):
    """Return the same self-check without its verdicts."""
    return SelfCheck(check._headline, check._trial)
