"""Installs as a user makes them: in a new environment outside the checkout, by the manual's commands."""

import contextlib
import json
import os
import re
import shlex
import subprocess
import sys
import sysconfig
import tarfile
import zipfile
from collections.abc import Sequence
from pathlib import Path

from hp_release.releasing import build
from hp_release.workspace import Member, ReleaseError, Workspace

# The siblings that a package may bring, where that is promised. None of these brings transformers.
_LIGHT = {
    "hp-base": set(),
    "hp-convert": {"hp-base"},
    "hp-graph": {"hp-base", "hp-kernels", "hp-mesh", "hp-parallel"},
    "hp-kernels": {"hp-base", "hp-mesh"},
    "hp-losses": set(),
    "hp-mesh": {"hp-base"},
    "hp-monitor": {"hp-base"},
    "hp-parallel": {"hp-base", "hp-kernels", "hp-mesh"},
    "hp-profiler": set(),
}
_APP = "hp-text-sft"  # the one in docs/install.md


class Trial:
    """A new environment in an empty folder. `overrides` are KEY=VALUE for the quickstarts."""

    def __init__(self, workspace: Workspace, folder: Path, overrides: Sequence[str]) -> None:
        self._workspace, self._folder, self._overrides = workspace, folder, overrides
        self._venv, self._constraints = folder / "venv", folder / "constraints.txt"
        self._bin = self._venv / ("Scripts" if os.name == "nt" else "bin")
        # The pins add nothing. They choose the versions that uv has cached.
        self._constraints.write_text("\n".join(workspace.pins()), encoding="utf-8")
        leaks = ("PYTHONPATH", "PYTHONDONTWRITEBYTECODE", "UV_PROJECT_ENVIRONMENT", "UV_PYTHON")
        self._variables = {key: value for key, value in os.environ.items() if key not in leaks} | {
            "HP_CACHE": str(folder / "cache"),
            "UV_CONSTRAINT": str(self._constraints),
            "VIRTUAL_ENV": str(self._venv),
        }
        self._run("uv", "venv", "--quiet", "--python", sys.executable, str(self._venv))

    def from_wheels(self, name: str) -> None:
        member = self._workspace.member(name)
        self._install_wheel(member)
        _check_archives(member, self._folder / "dist")
        if name in _LIGHT:
            heavy = self._installed() & {*self._workspace.members, "transformers"} - {name}
            if heavy != _LIGHT[name]:
                raise ReleaseError(f"{name} brings {sorted(heavy)}.\nIt should bring {sorted(_LIGHT[name])}.")
        self._try(member)

    def from_git_with_uv(self, name: str) -> None:
        """Run the manual's command, with this app's name and folder in it."""
        member, shown = self._workspace.member(name), self._workspace.member(_APP)
        *words, requirement = self._in_manual("uv pip install .*git\\+")
        requirement = requirement.replace(_APP, name, 1).removesuffix(shown.folder.name) + member.folder.name
        self._run(*words, requirement, "--quiet")
        self._try(member)

    def from_clone_with_pip(self) -> None:
        # uv links torch and the other third parties from its cache, where pip would download them.
        self._install_wheel(self._workspace.member(_APP))
        self._run("uv", "pip", "uninstall", "--quiet", *self._installed() & self._workspace.members.keys())
        self._run("uv", "pip", "install", "--quiet", "pip")
        self._run(*self._in_manual("git clone"), "--quiet")
        _, *words = self._in_manual(r"pip install \./")
        self._run(str(self._bin / "pip"), *words, "--quiet")
        self._try(self._workspace.member(_APP))

    def _install_wheel(self, member: Member) -> None:
        """A constraint installs nothing, so siblings come only if the wheel's own metadata asks for them."""
        built = {m.name: build(m, self._folder / "dist") for m in self._workspace.with_siblings(member.name)}
        with self._constraints.open("a", encoding="utf-8") as file:
            file.writelines(f"\n{name} @ {wheel.as_uri()}" for name, wheel in built.items())
        self._run("uv", "pip", "install", "--quiet", str(built[member.name]))

    def _try(self, member: Member) -> None:
        """Run the README's example: an app's quickstart, or a package's script."""
        self._run("uv", "pip", "check", "--quiet")
        borrow_bytecode(self._venv)
        for script in member.scripts:
            self._run(str(self._bin / script), "--help", quietly=True)
        readme = (member.folder / "README.md").read_text(encoding="utf-8")
        if quickstart := re.search(rf"^{member.name} (train --example .*)", readme, re.M):
            self._run(str(self._bin / member.name), *shlex.split(quickstart[1]), *self._overrides)
            if not any(self._folder.glob("runs/*/model/*.safetensors")):
                raise ReleaseError(f"{member.name}'s quickstart left no model.\nSee its output above.")
        else:
            example, *_ = re.findall(r"```python\n(.*?)```", readme, re.S)
            (self._folder / "example.py").write_text(example, encoding="utf-8")
            self._run(str(self._bin / "python"), "example.py")

    def _in_manual(self, start: str) -> list[str]:
        """The first command that begins so, with the checkout as the repository."""
        manual = (self._workspace.root / "docs" / "install.md").read_text(encoding="utf-8")
        line = re.findall(f"^{start}.*", manual.replace("\\\n", ""), re.M)[0]
        return shlex.split(line.replace("$HP_URL", self._workspace.root.as_uri()))

    def _installed(self) -> set[str]:
        listed = self._run("uv", "pip", "list", "--quiet", "--format", "json", quietly=True)
        return {package["name"] for package in json.loads(listed)}

    def _run(self, *words: str, quietly: bool = False) -> bytes:
        print("$", shlex.join(words), flush=True)
        output = subprocess.PIPE if quietly else None
        return subprocess.run(words, cwd=self._folder, env=self._variables, stdout=output, check=True).stdout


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


def _check_archives(member: Member, dist: Path) -> None:
    stem, source = f"{member.module}-{member.version}", member.folder / "src"
    with (
        zipfile.ZipFile(dist / f"{stem}-py3-none-any.whl") as wheel,
        tarfile.open(dist / f"{stem}.tar.gz") as sdist,
    ):
        held = {*wheel.namelist(), *sdist.getnames()}
    wanted = {f.relative_to(source).as_posix() for f in source.rglob("*.*") if f.suffix != ".pyc"}
    wanted |= {f"{member.module}/py.typed", f"{stem}.dist-info/licenses/LICENSE"}
    wanted |= {f"{stem}/{name}" for name in ("CHANGELOG.md", "LICENSE", "README.md")}
    if missing := sorted(wanted - held):
        raise ReleaseError(f"{member.name} is built without {', '.join(missing)}.\nSee its pyproject.toml.")
