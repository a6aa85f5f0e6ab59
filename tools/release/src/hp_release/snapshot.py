"""Compares the public interface with its snapshot: facts may be added, and none may go."""

import importlib
import json
import pkgutil
from collections.abc import Iterable, Mapping, Sequence
from types import ModuleType

from hp_release import surface
from hp_release.workspace import ReleaseError, Workspace

FILE = "tests-integration/public_api.json"
ADVICE = (
    "Restore what was released. A renamed class stays in `__all__` under its old name too, "
    "and a new parameter comes last and has a default."
)
_CONFIG = "hp_trainer.config.schema:Config"
_PUBLIC_SUBMODULES = ("hp_trainer.extending",)
Interface = Mapping[str, Sequence[str]]


def compare(workspace: Workspace, *, rewrite: bool = False) -> list[str]:
    """Return what breaks the snapshot. Every member must be installed.

    `rewrite` adds the new facts to the snapshot, and raises ReleaseError if that would drop an old one.
    """
    file, now = workspace.root / FILE, current(workspace)
    broken = breaks(json.loads(file.read_text(encoding="utf-8")), now)
    if rewrite:
        if broken:
            raise ReleaseError(
                "\n".join(["the snapshot may only grow, and was not written:", *broken, ADVICE])
            )
        # One line for each entry keeps the diff readable.
        lines = (f"{json.dumps(path)}: {json.dumps(facts)}" for path, facts in sorted(now.items()))
        file.write_text("{\n" + ",\n".join(lines) + "\n}\n", encoding="utf-8")
    return broken


def current(workspace: Workspace) -> Interface:
    """Return the public interface of the installed members."""
    members = workspace.members.values()
    modules = [importlib.import_module(name) for name in (*(m.module for m in members), *_PUBLIC_SUBMODULES)]
    entries = [*surface.of_config(pkgutil.resolve_name(_CONFIG).model_json_schema())]
    for member in members:
        for script, function in member.scripts.items():
            entries += surface.of_script(script, pkgutil.resolve_name(function))
    return merged([*entries, *of_modules(modules)])


def of_modules(modules: Sequence[ModuleType]) -> surface.Entries:
    """Yield the modules' names, and the keys of the config sections that an `APP` among them brings."""
    names = surface.exported_names(modules)
    for module in modules:
        yield from surface.of_module(module, names)
        if "APP" in module.__all__ and isinstance(module.APP.sections, Mapping):
            for name, section in module.APP.sections.items():
                yield from surface.of_config(section.model_json_schema(), f"config {name}")


def merged(entries: Iterable[tuple[str, list[str]]]) -> Interface:
    """Join the facts of entries with one path, as when two apps bring the same section."""
    interface: dict[str, list[str]] = {}
    for path, facts in entries:
        interface[path] = list(dict.fromkeys([*interface.get(path, ()), *facts]))
    return interface


def breaks(before: Interface, now: Interface) -> list[str]:
    """Return a line for each change that would break a user of the interface `before`."""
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
