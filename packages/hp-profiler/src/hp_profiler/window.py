"""Traces a window of steps with torch's profiler."""

import warnings
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any

from hp_profiler.config import ProfilerConfig
from hp_profiler.outputs import make_way, upload, warn_on_failure

PREFIX = "hp/"


def section(name: str) -> AbstractContextManager[Any]:
    """Return a context that names a range in the trace.

    The summary knows the names `data`, `optimizer`, `checkpoint` and `evaluation`.
    """
    from torch.profiler import record_function

    return record_function(PREFIX + name)


class Profiler:
    """Traces the steps in its config, and writes the trace to `rank_N` in `config.output_path`.

    Without that path, or if it is a URL to upload to, the trace is written in `folder`.
    """

    def __init__(
        self, config: ProfilerConfig, folder: Path | str = "profile", *, device: str = "cpu", rank: int = 0
    ) -> None:
        self._config, self._device, self._rank = config, device, rank
        self._url = config.output_path if "://" in (config.output_path or "") else None
        folder = folder if self._url else config.output_path or folder
        self.folder = Path(folder).expanduser() / f"rank_{rank}"
        self._session: Any = None
        self._recorded: list[int] = []
        self._files_before: set[tuple[Path, int]] = set()

    @contextmanager
    def step(self, number: int) -> Iterator[None]:
        """Return a context to wrap around the step with this number."""
        config = self._config
        chosen = config.rank_ids is None or self._rank in config.rank_ids
        if not chosen or not config.start_step - config.warmup_steps <= number <= config.stop_step:
            yield
            return
        if self._session is None:
            self._files_before = self._files()
            self._session = self._open(
                max(config.start_step - number, 0), config.stop_step + 1 - max(number, config.start_step)
            )
            self._session.start()
        else:
            self._session.step()
        if number >= config.start_step:
            self._recorded.append(number)
        with section(f"step {number}"):
            yield
        if number == config.stop_step:
            self.close()

    def close(self) -> None:
        """Write what a run that ends inside the window has recorded."""
        session, self._session = self._session, None
        if session is not None:
            with warn_on_failure(f"the trace could not be written to {self.folder}"):
                session.stop()
            if self._url and self._recorded:
                upload(self.folder, [file for file, _ in self._files() - self._files_before], self._url)
            self._recorded = []

    def _files(self) -> set[tuple[Path, int]]:
        """Return the folder's files with their times, which tells a session's from the user's."""
        return {(file, file.stat().st_mtime_ns) for file in self.folder.rglob("*") if file.is_file()}

    def _open(self, warmup: int, active: int) -> Any:
        import torch

        config = self._config
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Profiler won't be using warmup")
            if self._device == "npu":
                from hp_profiler.npu import open_session

                return open_session(config, self.folder, warmup, active)
            kinds = torch.profiler.ProfilerActivity
            return torch.profiler.profile(
                activities=[kinds.CPU, kinds.CUDA] if self._device == "cuda" else [kinds.CPU],
                schedule=torch.profiler.schedule(wait=0, warmup=warmup, active=active, repeat=1),
                on_trace_ready=self._write,
                profile_memory=config.memory,
                with_stack=config.with_stack,
            )

    def _write(self, session: Any) -> None:
        file = self.folder / f"steps_{self._recorded[0]}-{self._recorded[-1]}.pt.trace.json"
        session.export_chrome_trace(str(make_way(file, f'"{PREFIX}step '.encode())))
