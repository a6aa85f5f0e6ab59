"""The packages whose tests a change can break."""

from hp_release.workspace import Workspace

# Outside the members, these reach no package's tests. Anything else reaches all.
_HARMLESS = ("README.md", "docs/", "recipes/", "tests-integration/", "tools/benchmarks/")
# Inside a member, these do not reach its dependents.
_PRIVATE = ("CHANGELOG.md", "LICENSE", "README.md", "tests/")


def affected(workspace: Workspace, since: str) -> list[str]:
    """By what has changed, committed or not, since this branch left `since`."""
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
            found |= workspace.with_dependents([folders[folder]])
    return sorted(found)
