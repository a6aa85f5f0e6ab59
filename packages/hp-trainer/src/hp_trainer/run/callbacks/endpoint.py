"""Ties the adapters on `generation.endpoint` to their run."""

from hp_base import digest
from hp_trainer.callback import RunCallback
from hp_trainer.folder.files import RunFolder
from hp_trainer.trainer.endpoint import SentAdapters


class AdapterOwner(RunCallback):
    """A resume so finds what a kill has left, and another run on that server, or a copy of this, does not."""

    def __init__(self, adapters: SentAdapters, folder: RunFolder) -> None:
        self._adapters = adapters
        adapters.owner = digest([folder.noted("run_id"), str(folder.path.resolve())])

    def close(self) -> None:
        self._adapters.close()
