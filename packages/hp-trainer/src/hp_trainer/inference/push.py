"""`export --push`: find a run's export or write one, say what is sent, and send it."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from tqdm import tqdm

from hp_base import InputError, counted, private_cache, say
from hp_models import CardContent, HubRepository, OutputFolder, Upload
from hp_trainer.app import App
from hp_trainer.folder.files import RunFolder
from hp_trainer.inference.export import exported_card, needs_checkpoint, write_checkpoint
from hp_trainer.inference.target import is_run
from hp_trainer.trainer.exporting import listed_inside


@contextmanager
def scratch_folder() -> Iterator[Path]:
    """Yield a path for an export that is only uploaded. It is in hp's cache, since /tmp may be in memory."""
    with ExitStack() as stack:
        try:
            scratch = stack.enter_context(TemporaryDirectory(dir=private_cache("uploads")))
        except OSError as error:
            raise InputError(f"hp's cache cannot be written ({error}).\nAdd --to DIR.") from None
        yield Path(scratch, "export")


def push_model(app: App, name: Path, settings: list[str], step: int | None, to: HubRepository) -> None:
    """Upload an export, or a run's model/. Where that is not what is asked for, export a checkpoint."""
    run = RunFolder(name)
    from_checkpoint = needs_checkpoint(run, step, app)
    if not is_run(run):
        if settings:
            raise InputError(f"{name} is no run, so it is sent as it is.\nLeave {settings[0]} out.")
        push_folder(run.path, to)
    elif from_checkpoint or settings:
        with scratch_folder() as folder:
            step = step if from_checkpoint else run.exported_step()
            say(f"Step {write_checkpoint(name, folder, settings, app.schema, step)[0]} is exported.")
            push_folder(folder, to)
    else:
        say(f"Step {run.exported_step()} is in {run.model}.")
        push_folder(run.model, to, exported_card(run, app.schema))


def push_folder(folder: Path, to: HubRepository, card: CardContent | None = None) -> None:
    """List what an upload of the export in `folder` changes, and then make it."""
    to.refresh()  # Writing the export may have taken long.
    upload = Upload.plan(_output(folder), to, card)
    there = to.files or set()
    kind = f"{'a new' if to.files is None else 'an existing'} {'public' if to.public else 'private'}"
    say(f"Sending {counted(len(upload.add), 'file')} to {to.url}, {kind} repository:")
    for name, content in upload.add.items():
        size = len(content) if isinstance(content, bytes) else content.stat().st_size
        replaces = ", in place of the one there" if name in there else ""
        say(f"  {tqdm.format_sizeof(size, 'B'):>7}  {name}{replaces}")
    if upload.delete:
        say(f"Deleting there, as parts of an earlier model: {', '.join(upload.delete)}")
    own = {Path(name).parts[0] for name in upload.add}
    if left := sorted(path.name for path in folder.iterdir() if path.name not in own and path.name[0] != "."):
        say(f"Not sent: {', '.join(left)}")
    for text in upload.notes:
        say(f"Note: {text}.")
    to.commit(upload.add, upload.delete)
    say(f"The model is at {to.url}.")


def _output(folder: Path) -> OutputFolder:
    """Return an export with its manifest, which a run keeps outside it."""
    folder = folder.absolute()
    run = folder.parent.parent if folder.parent.name == "exports" else folder.parent
    if (run / "run.json").is_file() and (output := RunFolder(run).output(folder)).listed():
        return output
    return listed_inside(folder)
