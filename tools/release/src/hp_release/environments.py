"""Environments other than the workspace's own."""

import contextlib
import os
import sysconfig
from pathlib import Path

from packaging.version import Version

from hp_release.workspace import Workspace


def borrow_bytecode(environment: Path) -> None:
    """Link this environment's bytecode into another, which would take seconds to compile torch again.

    uv links one source file into both. Python compiles a file anew whose time or size is not the one cached.
    """
    own = Path(sysconfig.get_path("purelib"))
    other = Path(sysconfig.get_path("purelib", "venv", {"base": str(environment)}))
    for folder, inner, files in os.walk(own):
        there = other / Path(folder).relative_to(own)
        if there.name == "__pycache__":
            there.mkdir(exist_ok=True)
            for name in files:
                with contextlib.suppress(OSError):  # it is there, or on another disk
                    os.link(Path(folder, name), there / name)
        elif not there.is_dir():
            inner.clear()


def floor(workspace: Workspace, name: str) -> Version:
    """The lowest version of a dependency that any member admits."""
    return min(
        Version(bound.version)
        for member in workspace.members.values()
        for need in member.declared
        for bound in need.specifier
        if need.name == name and bound.operator == ">="
    )
