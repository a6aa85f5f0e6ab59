"""The exceptions that hp raises on purpose, and how their messages are shown."""

from collections.abc import Iterator
from contextlib import contextmanager

from hp_base import InputError, TrainingError, first_line, ran_out_of_memory

RESUMES = "The same command resumes from the last checkpoint."
MEMORY_FIX = (
    "Lower training.micro_batch_tokens or data.max_seq_len, set model.activation_checkpointing=offload, "
    "train fewer weights with lora.rank=16, or shard over more devices."
)


class NeedsPostTraining(InputError):
    """The data holds preferences or labels, which fine-tuning does not learn from."""


class OtherRankFailed(TrainingError):
    """The cause is on another rank, which reports it."""


class RewardError(TrainingError):
    """A scoring function has failed. Every rank raises this, and the weights are those of a whole step."""


class ScoringInterrupted(TrainingError):
    """A signal has ended the wait for a scoring function. Every rank raises this, once `step` is saved."""

    def __init__(self, signal: int, step: int = 0) -> None:
        super().__init__(signal, step)
        self.signal, self.step = signal, step


class StopTraining(Exception):
    """A callback raises this to end the run after the current step, with a checkpoint and an export."""


@contextmanager
def as_input_errors() -> Iterator[None]:
    """Raise the other packages' refusals as InputError, and a lack of memory as TrainingError."""
    from hp_data import DataError, PreferenceData
    from hp_mesh import MeshError
    from hp_models import ModelError
    from hp_sampling import SamplingError, ScoringError

    try:
        yield
    except PreferenceData as error:
        raise NeedsPostTraining(str(error)) from None
    except (DataError, MeshError, ModelError, SamplingError, ScoringError) as error:
        raise InputError(str(error)) from None
    except TrainingError:
        raise
    except (RuntimeError, MemoryError) as error:
        if not ran_out_of_memory(error):
            raise
        raise TrainingError(f"out of memory ({first_line(error)[:200]}).\n{MEMORY_FIX}") from None
