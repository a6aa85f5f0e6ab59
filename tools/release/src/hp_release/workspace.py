"""The packages and apps of a checkout, as their pyproject.toml files state them."""

import subprocess
import tomllib
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from packaging.version import Version


class ReleaseError(Exception):
    """A cause on the first line, and the way out on the second."""


@dataclass(frozen=True)
class Member:
    name: str
    version: Version
    folder: Path
    required: list[Requirement]
    extras: dict[str, list[Requirement]]
    scripts: dict[str, str]
    not_imported: dict[str, str]  # needed all the same, and why

    @classmethod
    def read(cls, file: Path) -> "Member":
        content = tomllib.loads(file.read_text(encoding="utf-8"))
        project = content["project"]
        extras = project.get("optional-dependencies", {})
        return cls(
            project["name"],
            Version(project["version"]),
            file.parent,
            [_requirement(line) for line in project.get("dependencies", [])],
            {extra: [_requirement(line) for line in lines] for extra, lines in extras.items()},
            project.get("scripts", {}),
            content.get("tool", {}).get("hp-release", {}).get("not-imported", {}),
        )

    @property
    def declared(self) -> list[Requirement]:
        return self.required + [need for needs in self.extras.values() for need in needs]

    @property
    def module(self) -> str:
        return self.name.replace("-", "_")

    @property
    def tag(self) -> str:
        return f"{self.name}-v{self.version}"


def _requirement(line: str) -> Requirement:
    need = Requirement(line)
    need.name = canonicalize_name(need.name)
    return need


class Workspace:
    def __init__(self, root: Path) -> None:
        files = sorted([*root.glob("packages/*/pyproject.toml"), *root.glob("apps/*/pyproject.toml")])
        if not files:
            raise ReleaseError(f"{root} has no packages.\nRun this in the root of the checkout.")
        self.root = root
        self.members = {member.name: member for member in map(Member.read, files)}

    def member(self, name: str) -> Member:
        if name not in self.members:
            raise ReleaseError(f"there is no package {name!r}.\nThey are: {', '.join(self.members)}.")
        return self.members[name]

    def with_siblings(self, name: str) -> list[Member]:
        """A member and all that it needs of the others, with any extra."""
        found = {name: self.member(name)}
        for need in found[name].declared:
            if need.name in self.members:
                found |= {member.name: member for member in self.with_siblings(need.name)}
        return list(found.values())

    def with_dependents(self, names: Iterable[str]) -> set[str]:
        wanted = set(names)
        return {name for name in self.members if wanted & {m.name for m in self.with_siblings(name)}}

    def pins(self) -> list[str]:
        content = tomllib.loads((self.root / "pyproject.toml").read_text(encoding="utf-8"))
        return list(content["tool"]["uv"]["constraint-dependencies"])

    def git(self, *words: str) -> str:
        done = subprocess.run(["git", *words], cwd=self.root, capture_output=True, encoding="utf-8")
        if done.returncode:
            cause = done.stderr.strip().partition("\n")[0]
            raise ReleaseError(f"git {' '.join(words)} failed ({cause}).\nCheck the names, or fetch them.")
        return done.stdout
