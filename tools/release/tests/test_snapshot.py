import types

import pytest

from hp_release import snapshot, surface
from hp_release.snapshot import breaks
from hp_release.workspace import ReleaseError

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
    return dict([*snapshot.of_modules([module]), *surface.of_script("app", module.main), *keys])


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


RENAMED = """
class {Weights}: ...
class {Piece}({Weights}): ...
def split(whole: {Weights} | None, parts: "list[{Piece}] | None") -> dict[{Weights}, list[{Piece}]]: ...
def other(value: type("{Weights}", (), {{}})): ...
__all__ = ["{Weights}", "{Piece}", "split"]
"""


def exported(source):
    module = types.ModuleType("types")
    exec(source, vars(module))
    return snapshot.merged(snapshot.of_modules([module]))


def test_a_class_may_be_renamed_while_its_old_name_is_exported():
    before = exported(RENAMED.format(Weights="Weights", Piece="Piece"))
    renamed = RENAMED.format(Weights="Parameters", Piece="Shard")
    renamed += "Weights, Piece = Parameters, Shard\n__all__ += ['Weights', 'Piece']\n"
    assert breaks(before, exported(renamed)) == []
    assert {"takes Parameters", "takes Weights"} <= set(exported(renamed)["types split whole"])
    assert "types split parts has lost: takes list[Piece]" in breaks(
        before, exported(renamed + "__all__.remove('Piece')")
    )
    assert "types split whole has lost: takes Weights" in breaks(
        before, exported(renamed + "class Weights: ...")
    )


def test_an_unrelated_class_of_the_same_name_gets_no_alias():
    source = RENAMED.format(Weights="Parameters", Piece="Shard")
    source += "Weights = Parameters\n__all__ += ['Weights', 'other']"
    assert "takes Weights" not in exported(source)["types other value"]


def test_an_apps_sections_and_lazy_names_are_recorded_without_pydantics_members():
    source = (
        SOURCE
        + """
import types
APP = types.SimpleNamespace(sections={"optimizer": Optimizer})
__all__ = ["APP", "Lazy"]
def __getattr__(name):
    return Optimizer
"""
    )
    found, own_keys = exported(source), interface(SOURCE)
    assert {path: facts for path, facts in found.items() if path.startswith("config ")} == {
        path: facts for path, facts in own_keys.items() if path.startswith("config ")
    }
    assert [path for path in found if path.startswith("types Lazy ")] == ["types Lazy name", "types Lazy lr"]


def test_rewriting_adds_facts_and_refuses_to_drop_one(tmp_path, monkeypatch):
    workspace, file = types.SimpleNamespace(root=tmp_path), tmp_path / snapshot.FILE
    file.parent.mkdir()
    file.write_text("{}")
    monkeypatch.setattr(snapshot, "current", lambda _: interface(SOURCE))
    assert snapshot.compare(workspace, rewrite=True) == []
    written = file.read_text()
    monkeypatch.setattr(
        snapshot, "current", lambda _: interface(SOURCE.replace("tp: int = 1", "tp: int = 2"))
    )
    with pytest.raises(ReleaseError, match="fit tp has lost: default 1"):
        snapshot.compare(workspace, rewrite=True)
    assert file.read_text() == written
