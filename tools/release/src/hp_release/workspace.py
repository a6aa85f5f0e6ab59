"""A checkout's packages and apps, as their pyproject.toml files state them, and which a change reaches."""

import subprocess
import tomllib
from dataclasses import dataclass
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from packaging.version import Version

# Outside the members, these reach no package's tests. Anything else reaches all.
_HARMLESS = ("README.md", "docs/", "recipes/", "tests-integration/", "tools/benchmarks/")
# Inside a member, these do not reach its dependents.
_PRIVATE = ("CHANGELOG.md", "LICENSE", "README.md", "tests/")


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

    def with_dependents(self, name: str) -> set[str]:
        return {other for other in self.members if self.members[name] in self.with_siblings(other)}

    def floor(self, name: str) -> Version:
        """The lowest version of a dependency that any member admits."""
        needs = (need for member in self.members.values() for need in member.declared if need.name == name)
        return min(Version(one.version) for need in needs for one in need.specifier if one.operator == ">=")

    def pins(self) -> list[str]:
        content = tomllib.loads((self.root / "pyproject.toml").read_text(encoding="utf-8"))
        return list(content["tool"]["uv"]["constraint-dependencies"])

    def git(self, *words: str) -> str:
        done = subprocess.run(["git", *words], cwd=self.root, capture_output=True, encoding="utf-8")
        if done.returncode:
            cause = done.stderr.strip().partition("\n")[0]
            raise ReleaseError(f"git {' '.join(words)} failed ({cause}).\nCheck the names, or fetch them.")
        return done.stdout


def affected(workspace: Workspace, since: str) -> list[str]:
    """The packages whose tests the changes can break, committed or not, since this branch left `since`."""
    changed = workspace.git("diff", "--name-only", "--no-renames", "-z", "--merge-base", since, "--")
    changed += workspace.git("ls-files", "--others", "--exclude-standard", "-z")
    folders = {
        f"{member.folder.relative_to(workspace.root).as_posix()}/": name
        for name, member in workspace.members.items()
    }
    found: set[str] = set()
    for path in filter(None, changed.split("\0")):
        folder = next((folder for folder in folders if path.startswith(folder)), None)
        if folder is None:
            if not path.startswith(_HARMLESS):
                return sorted(workspace.members)
        elif path.removeprefix(folder).startswith(_PRIVATE):
            found.add(folders[folder])
        else:
            found |= workspace.with_dependents(folders[folder])
    return sorted(found)
