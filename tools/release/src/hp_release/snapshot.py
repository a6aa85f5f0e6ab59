"""The public interface against its snapshot: facts may be added, and none may go."""

import importlib
import json
import pkgutil
from collections.abc import Mapping, Sequence

from hp_release import surface
from hp_release.workspace import Workspace

FILE = "tests-integration/public_api.json"
Interface = Mapping[str, Sequence[str]]


def compare(workspace: Workspace, *, rewrite: bool = False) -> list[str]:
    """What breaks the snapshot. Every member must be installed."""
    file, now = workspace.root / FILE, current(workspace)
    if rewrite:
        # A line an entry, for the diff's reader.
        lines = (f"{json.dumps(path)}: {json.dumps(facts)}" for path, facts in sorted(now.items()))
        file.write_text("{\n" + ",\n".join(lines) + "\n}\n", encoding="utf-8")
    return breaks(json.loads(file.read_text(encoding="utf-8")), now)


def current(workspace: Workspace) -> Interface:
    entries = dict(
        surface.of_config(pkgutil.resolve_name("hp_trainer.config.schema:Config").model_json_schema())
    )
    for member in workspace.members.values():
        entries.update(surface.of_module(importlib.import_module(member.module)))
        for script, function in member.scripts.items():
            entries.update(surface.of_script(script, pkgutil.resolve_name(function)))
    return entries


def breaks(before: Interface, now: Interface) -> list[str]:
    found = []
    for path in sorted({*before, *now}):
        holder = path.rpartition(" ")[0]
        if path not in now:
            if holder in now or not holder:
                found.append(f"{path} is gone")
            continue
        if lost := [fact for fact in before.get(path, ()) if fact not in (*now[path], surface.REQUIRED)]:
            found.append(f"{path} has lost: {', '.join(lost)}")
        if (
            holder in before
            and surface.REQUIRED in now[path]
            and surface.REQUIRED not in before.get(path, ())
        ):
            found.append(f"{path} is newly required")
    return found
