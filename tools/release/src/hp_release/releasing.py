"""Bump, tag and build one package. Each says what it does, and in a dry run does nothing more."""

import difflib
import re
import shlex
import subprocess
from pathlib import Path

from packaging.version import Version

from hp_release.checks import changes, faults
from hp_release.workspace import Member, ReleaseError, Workspace

_NEXT, _NEEDS = "Unreleased", "### Needs"


def bump(workspace: Workspace, name: str, to: str, *, dry_run: bool) -> None:
    """Set the version, head the changelog with it, and move the siblings' ranges that leave it out."""
    member = workspace.member(name)
    version = _next_version(member.version, to)
    if not changes(member, _NEXT):
        raise ReleaseError(
            f"{name}'s CHANGELOG.md says nothing under `## {_NEXT}`.\nTell users what changed, there."
        )
    edits = _edit(member.folder / "pyproject.toml", r"^version *=.*", f'version = "{version}"', 1)
    edits |= _edit(member.folder / "CHANGELOG.md", f"^## {_NEXT}$", f"## {version}", 1)
    for other in workspace.members.values():
        if any(need.name == name and version not in need.specifier for need in other.declared):
            ranges = rf"""(["']{name}(?:\[[^]]*\])?) *[~=<>!][^"';]*"""
            edits |= _edit(other.folder / "pyproject.toml", ranges, rf"\1~={version}")
            edits |= _with_need(other, f"{name} {version}")
    for file, text in edits.items():
        place = file.relative_to(workspace.root).as_posix()
        before = file.read_text(encoding="utf-8").splitlines()
        print(*difflib.unified_diff(before, text.splitlines(), place, place, n=0, lineterm=""), sep="\n")
        if not dry_run:
            file.write_text(text, encoding="utf-8")


def _with_need(member: Member, need: str) -> dict[Path, str]:
    """List it at the end of the coming section, whose upgrade steps must stay first."""
    file, coming = member.folder / "CHANGELOG.md", changes(member, _NEXT)
    if not coming:
        return _edit(file, rf"^(## {_NEXT}\s+)?(?=## )", f"## {_NEXT}\n\n{_NEEDS}\n\n- {need}\n\n", 1)
    heading = "" if _NEEDS in coming else f"\n{_NEEDS}\n\n"
    return _edit(file, rf"(^## {_NEXT}\s+{re.escape(coming)})", rf"\1\n{heading}- {need}", 1)


def _next_version(now: Version, to: str) -> Version:
    named = {
        "major": f"{now.major + 1}.0.0",
        "minor": f"{now.major}.{now.minor + 1}.0",
        "patch": f"{now.major}.{now.minor}.{now.micro + 1}",
    }.get(to, to)
    if not re.fullmatch(r"\d+\.\d+\.\d+", named) or Version(named) <= now:
        raise ReleaseError(f"{to!r} is no version after {now}.\nGive major, minor, patch or a later X.Y.Z.")
    return Version(named)


def _edit(file: Path, pattern: str, replacement: str, count: int = 0) -> dict[Path, str]:
    text, found = re.subn(pattern, replacement, file.read_text(encoding="utf-8"), count=count, flags=re.M)
    if not found:
        raise ReleaseError(f"{file} has no match for {pattern}.\nWrite it as the other packages do.")
    return {file: text}


def tag(workspace: Workspace, name: str, *, dry_run: bool) -> None:
    """Tag HEAD. Pushing the tag, which publishes, is left to the caller."""
    member, *siblings = workspace.with_siblings(name)
    tags = workspace.git("tag", "--list").split()
    if member.tag in tags:
        raise ReleaseError(f"the tag {member.tag} exists.\nBump {name} first.")
    if workspace.git("status", "--porcelain"):
        raise ReleaseError("there are changes that are not committed.\nCommit or stash them.")
    if found := faults(workspace):
        raise ReleaseError(f"the checks fail.\n{found[0]}")
    if changes(member, _NEXT):
        raise ReleaseError(f"{name}'s CHANGELOG.md has changes under `## {_NEXT}`.\nBump it first.")
    # Users get the siblings as they were released, so those must be what the tests have seen.
    for sibling in reversed(siblings):
        shipped = [str(sibling.folder / part) for part in ("src", "pyproject.toml")]
        if sibling.tag not in tags:
            raise ReleaseError(f"{name} needs {sibling.tag}, which has no tag.\nTag {sibling.name} first.")
        if workspace.git("diff", "--name-only", sibling.tag, "HEAD", "--", *shipped):
            raise ReleaseError(
                f"{name} needs {sibling.name}, which has changed since {sibling.tag}.\nRelease that first."
            )
    notes = f"{name} {member.version}\n\n{changes(member, str(member.version))}"
    if not dry_run:
        workspace.git("tag", "--annotate", "--cleanup=whitespace", "--message", notes, member.tag)
    print(f"{notes}\n\n{'Would tag' if dry_run else 'Tagged'} {member.tag}. Pushing that tag publishes it.")


def chosen(workspace: Workspace, name_or_tag: str) -> Member:
    """A tag must name the version that the checkout has."""
    tagged = re.fullmatch(r"(.+)-v(\d.*)", name_or_tag)
    member = workspace.member(tagged[1] if tagged else name_or_tag)
    if tagged and name_or_tag != member.tag:
        raise ReleaseError(
            f"{member.name} is at {member.version}, not {tagged[2]}.\nTag the commit that bumps it."
        )
    return member


def build(member: Member, out: Path, *, dry_run: bool = False) -> Path:
    """Build the sdist, and from it the wheel, whose path is returned."""
    command = ["uv", "build", "--quiet", "--no-sources", "--out-dir", str(out), str(member.folder)]
    print(shlex.join(command), flush=True)
    if not dry_run:
        subprocess.run(command, check=True)
    return out / f"{member.module}-{member.version}-py3-none-any.whl"
