"""`--nproc`: local ranks through torch's launcher, with one message and one exit status between them."""

import logging
import os
import sys
import tempfile
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from hp_trainer.output import labelled

_FIRST_FAILURE = "first_failure"


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


def launch(module: str, arguments: list[str], ranks: int) -> int:
    from torch.distributed.elastic.multiprocessing import DefaultLogsSpecs, SignalException
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
    from torch.distributed.launcher.api import LaunchConfig, elastic_launch

    os.environ.setdefault("OMP_NUM_THREADS", str(max(1, usable_cores() // ranks)))
    # The launcher would add its own account of a failure that a rank has explained.
    logging.disable(logging.CRITICAL)
    with tempfile.TemporaryDirectory(prefix="hp-launch-") as logs:
        config = LaunchConfig(
            min_nodes=1,
            max_nodes=1,
            nproc_per_node=ranks,
            logs_specs=DefaultLogsSpecs(log_dir=logs),
            run_id=uuid.uuid4().hex,
            rdzv_backend="c10d",
            rdzv_endpoint="127.0.0.1:0",
            local_addr="127.0.0.1",
            max_restarts=0,
        )
        try:
            elastic_launch(config, sys.executable)("-m", module, *arguments)
        except SignalException as stopped:
            return 128 + stopped.sigval
        except ChildFailedError as failed:
            for file in Path(logs).rglob(_FIRST_FAILURE):
                return int(file.read_text() or 1)
            rank, failure = failed.get_first_failure()
            if failure.exitcode > 0:
                return 1
            cause = f"rank {rank} was ended by {failure.signal_name()}."
            print(
                labelled("error", f"{cause}\nThe same command resumes from the last checkpoint."),
                file=sys.stderr,
            )
            return 128 - failure.exitcode
    return 0


@contextmanager
def claim_failure(status: int) -> Iterator[bool]:
    """True on the first rank of this machine to fail. The others wait until it has spoken."""
    error_file = os.environ.get("TORCHELASTIC_ERROR_FILE")
    # torchrun keeps a folder for each attempt, and one inside it for each rank.
    attempt = Path(error_file).parent.parent if error_file and error_file != os.devnull else None
    if attempt is None or not attempt.is_dir():
        yield True
        return
    from filelock import FileLock

    marker = attempt / _FIRST_FAILURE
    with FileLock(marker.with_suffix(".lock")):
        first = not marker.exists()
        if first:
            marker.write_text(str(status))
        yield first
