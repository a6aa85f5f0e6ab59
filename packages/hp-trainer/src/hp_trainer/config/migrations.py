"""Keeps stored configs working: in another app, and after their run's folder has moved."""

import json
from pathlib import Path
from typing import Any

_PATH_KEYS = ("source", "_path", "_root", "_dir", "chat_template", "resume")
# Version 1 of the config had this section in every app, with these defaults.
_GRAPH = dict.fromkeys(["dp_mode", "fsdp_degree", "fsdp_reshard_after_forward", "ac_mode", "dump_path"]) | {
    "fsdp_enabled": True,
    "fsdp_bucketing": True,
    "enable_overlap": True,
    "inductor_mode": "default",
}


def without_graph_section(content: dict[str, Any]) -> dict[str, Any]:
    """Drop a `graph` section that a run has saved or that sets nothing, for an app that has none."""
    graph = content.get("graph") or {}
    if isinstance(graph, dict) and (graph.keys() == _GRAPH.keys() or graph.items() <= _GRAPH.items()):
        return {name: section for name, section in content.items() if name != "graph"}
    return content


def relocated(content: dict[str, Any], file: Path) -> dict[str, Any]:
    """Return a config file's content, with the paths into its run's old folder turned to the present one.

    This changes nothing in a file outside a run's folder, or in one whose `output_dir` its user has edited.
    """
    written = content.get("output_dir")
    for folder in (file.absolute().parent, file.resolve().parent):
        try:
            notes = json.loads((folder / "run.json").read_bytes())
            # Version 0.1 did not note the folder.
            is_own = notes["run_id"] and written == notes.get(
                "output_dir", written if file.name == "config.yaml" else None
            )
        except (OSError, ValueError, KeyError, TypeError):
            continue
        if is_own and isinstance(written, str) and Path(written).resolve() != folder.resolve():
            return dict(_moved(content, "", Path(written), folder)) | {"output_dir": str(folder)}
        break
    return content


def _moved(value: Any, key: str, old: Path, new: Path) -> Any:
    if isinstance(value, dict):
        return {name: _moved(item, str(name), old, new) for name, item in value.items()}
    if isinstance(value, list):
        return [_moved(item, key, old, new) for item in value]
    if isinstance(value, str) and key.endswith(_PATH_KEYS) and Path(value).is_relative_to(old):
        moved = new / Path(value).relative_to(old)
        # A partial copy may have left the model or the data behind.
        return str(moved) if moved.exists() or not Path(value).exists() else value
    return value
