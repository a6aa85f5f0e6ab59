"""What `export` and `Trainer.export` share: a folder's lock and manifest, and the line on a system prompt."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from os import W_OK, access
from pathlib import Path

from filelock import FileLock, Timeout

from hp_base import InputError, note
from hp_models import OutputFolder


def listed_inside(folder: Path) -> OutputFolder:
    """Return a folder that holds its own manifest."""
    return OutputFolder(folder, folder / ".hp_manifest.json")


def lock_file(folder: Path) -> Path:
    """Return the file that an export to `folder` locks. It is outside, as the folder may not exist."""
    folder = folder.resolve()
    is_inside = folder.is_dir() and not access(folder.parent, W_OK)
    return (folder if is_inside else folder.parent) / f".{folder.name}.export.lock"


@contextmanager
def exporting_alone(folder: Path) -> Iterator[None]:
    """Keep other exports out of a folder. The lock ends with its process, and its file with the block."""
    file = lock_file(folder)
    with ExitStack() as held:
        try:
            held.enter_context(FileLock(file, timeout=0))
        except Timeout:
            raise InputError(
                f"{folder} is in use by another export.\nWait for it, or export to another folder."
            ) from None
        except OSError as error:
            raise InputError(f"{folder} cannot be written ({error}).\nExport to another folder.") from None
        try:
            yield
        finally:
            with suppress(OSError):
                file.unlink()


def tell_of_system_prompt(folder: Path) -> None:
    """Say where an export in transformers' format has its system prompt, which may be private."""
    note(
        f"the system prompt is stored in the chat template in {folder}, so whoever gets the model can read it"
    )
