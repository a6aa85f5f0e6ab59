import types

import pytest

from hp_release import surface
from hp_release.snapshot import breaks

SOURCE = """
import argparse
from dataclasses import dataclass
from typing import Literal, Protocol
from pydantic import BaseModel

__all__ = ["Config", "Error", "Meter", "Sink", "fit"]

def fit(ranks: int, tp: int = 1, *, seed: int | None = None) -> list[str]: ...
def other(needed): ...

class Error(ValueError): ...

@dataclass(frozen=True)
class Config:
    size: int
    mode: Literal["a", "b"] = "a"
    # field

class Meter:
    def __init__(self, device):
        self.device, self._steps = device, 0
    def record(self, sizes): ...
    @classmethod
    def make(cls): ...
    # method

class Sink(Protocol):
    def write(self, step): ...
    # demand

def main():
    import sys
    if sys.argv[1] == "--help":
        return print("usage\\n  train  RUN\\n  init\\n  chat  DIR")
    parser = argparse.ArgumentParser()
    parser.add_argument("--nproc", default=1)
    parser.add_argument("--json", action="store_true")
    # flag
    parser.parse_intermixed_args()

class Optimizer(BaseModel):
    name: Literal["adamw", "muon"] = "adamw"
    lr: float = 2e-5
    # key

class Keys(BaseModel):
    optimizer: Optimizer = Optimizer()
"""


def interface(source):
    module = types.ModuleType("types")  # dataclasses look their module up
    exec(source, vars(module))
    keys = surface.of_config(module.Keys.model_json_schema())
    return dict([*surface.of_module(module), *surface.of_script("app", module.main), *keys])


def broken_by(old, new):
    assert SOURCE.count(old) == 1
    return [
        line.removeprefix("types ") for line in breaks(interface(SOURCE), interface(SOURCE.replace(old, new)))
    ]


@pytest.mark.parametrize(
    ("old", "new", "said"),
    [
        (', "fit"]', "]", "fit is gone"),
        ("tp: int", "tensor: int", "fit tp is gone"),
        ("tp: int = 1", "tp: int = 2", "fit tp has lost: default 1"),
        ("tp: int = 1", "cp=1, tp: int = 1", "fit tp has lost: at 1"),
        ("ranks: int,", "ranks: int, /,", "fit ranks has lost: by name"),
        ("seed: int | None", "seed: int", "fit seed has lost: takes None"),
        ("*, seed", "*, more, seed", "fit more is newly required"),
        ("list[str]", "list[int]", "fit has lost: returns list[str]"),
        ("(ValueError)", "(Exception)", "Error has lost: is ValueError"),
        ('["a", "b"]', '["a"]', "Config () mode has lost: takes 'b'"),
        ("self.device,", "self._device,", "Meter device is gone"),
        ("def record", "def measure", "Meter record is gone"),
        ("@classmethod", "", "Meter make has lost: of the class"),
        ("# demand", "def close(self): ...", "Sink close is newly required"),
        ("\\n  init", "", "app init is gone"),
        ('"--nproc"', '"--ranks"', "app chat --nproc is gone"),
        (', action="store_true"', ", default=False", "app chat --json has lost: no value"),
        ("# flag", "parser.add_argument('dir')", "app chat #1 is newly required"),
        ("lr: float", "rate: float", "config optimizer lr is gone"),
        ("2e-5", "1e-5", "config optimizer lr has lost: default 2e-05"),
        (', "muon"', "", "config optimizer name has lost: takes 'muon'"),
    ],
)
def test_a_change_that_breaks_a_user_is_named(old, new, said):
    assert broken_by(old, new)[0] == said


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ('"fit"]', '"fit", "other"]'),
        ("ranks: int,", "ranks: int | str = 1,"),
        ("*, seed", "cp=1, *, more=0, seed"),
        ("*, seed", "seed"),
        ("self._steps", "self._count"),
        ("# field", "more: int = 0"),
        ("# method", "def close(self, why): ..."),
        ("\\n  init", "\\n  init\\n  plan  RUN"),
        ("# flag", "parser.add_argument('--more')"),
        ("# key", "eps: float = 1e-8"),
        ('"muon"', '"muon", "sgd"'),
    ],
)
def test_a_compatible_change_passes(old, new):
    assert broken_by(old, new) == []
