"""What neither uv nor the tests see: uv ignores ranges on siblings, and one dependency brings the next."""

import ast
import re
import sys
from collections.abc import Iterator
from pathlib import Path

from packaging.utils import canonicalize_name

from hp_release.workspace import Member, Workspace

# Where a module is not named after its distribution.
_DISTRIBUTIONS = {"PIL": "pillow", "yaml": "pyyaml"}


def faults(workspace: Workspace) -> list[str]:
    return [
        f"{member.name}: {fault}"
        for member in workspace.members.values()
        for fault in (*_ranges(member, workspace), *_imports(member, workspace), *_files(member, workspace))
    ]


def changes(member: Member, heading: str) -> str:
    """What the changelog says under a heading."""
    file = member.folder / "CHANGELOG.md"
    text = file.read_text(encoding="utf-8") if file.exists() else ""
    found = re.search(rf"^## {re.escape(heading)}$(.*?)(?=^## |\Z)", text, re.M | re.S)
    return found[1].strip() if found else ""


def _ranges(member: Member, workspace: Workspace) -> Iterator[str]:
    for need in member.declared:
        if (sibling := workspace.members.get(need.name)) is None:
            continue
        if not need.specifier:
            yield f"{need} has no range. Write {need}~={sibling.version}."
        elif not need.specifier.contains(sibling.version, prereleases=True):
            yield f"{need} does not admit {sibling.name} {sibling.version}. Change the range."
        for extra in sorted(need.extras - sibling.extras.keys()):
            yield f"{need} asks for the extra {extra}, which {sibling.name} lacks. Correct it."


def _imports(member: Member, workspace: Workspace) -> Iterator[str]:
    imported: dict[str, Path] = {}
    for file in sorted(member.folder.glob("src/**/*.py")):
        for module in sorted(_modules_in(file) - sys.stdlib_module_names - {member.module}):
            imported.setdefault(_DISTRIBUTIONS.get(module) or canonicalize_name(module), file)
    for name in sorted(imported.keys() - {need.name for need in member.declared}):
        place = imported[name].relative_to(member.folder).as_posix()
        yield f"{place} imports {name}, which is not declared. Add it to the dependencies or to an extra."
    # An extra may just pass on a sibling's.
    own = [
        n for n in member.declared if n in member.required or not (n.extras and n.name in workspace.members)
    ]
    unused = {need.name for need in own} - imported.keys()
    for name in sorted(unused - member.not_imported.keys()):
        yield f"{name} is never imported. Remove it, or say why in [tool.hp-release.not-imported]."
    for name in sorted(member.not_imported.keys() - unused):
        yield f"{name} is imported, or not declared. Remove it from [tool.hp-release.not-imported]."


def _modules_in(file: Path) -> set[str]:
    names = []
    for node in ast.walk(ast.parse(file.read_bytes(), file)):
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
            names.append(node.module)
    return {name.partition(".")[0] for name in names}


def _files(member: Member, workspace: Workspace) -> Iterator[str]:
    licence = member.folder / "LICENSE"
    if not licence.exists() or licence.read_bytes() != (workspace.root / "LICENSE").read_bytes():
        yield "LICENSE is not the root's. Copy it."
    if not changes(member, str(member.version)):
        yield f"CHANGELOG.md says nothing under `## {member.version}`. Tell users what changed."
