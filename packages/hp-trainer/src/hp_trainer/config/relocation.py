"""A run's saved config follows its folder when that is copied or moved."""

import json
from pathlib import Path
from typing import Any

_PATH_KEYS = ("source", "_path", "_root", "_dir", "chat_template", "resume")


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
