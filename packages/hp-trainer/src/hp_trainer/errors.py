"""The exceptions of a run, beside hp-base's InputError and TrainingError."""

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


class StreamFailed(InputError):
    """A streamed source has a bad record, or cannot be read on. All ranks raise it, between two steps."""


class AbnormalStep(TrainingError):
    """The guard has found a step unsound. Every rank raises this."""


class RollBack(AbnormalStep):
    """The run goes back to its last checkpoint before the steps that the argument lists."""


class ScoringFailed(TrainingError):
    """A scoring function has failed. Every rank raises this, and the run saves its last whole step."""


class SamplerFailed(ScoringFailed):
    """The server at `generation.endpoint` has failed, or is not what it should be. The run ends alike."""


class ScoringInterrupted(ScoringFailed):
    """A signal has ended the wait for a scoring function. Its argument is the signal's number."""


class StopTraining(Exception):
    """A callback raises this to end the run after the current step, with a checkpoint and an export."""


@contextmanager
def explaining_out_of_memory() -> Iterator[None]:
    """Raise a lack of memory as a TrainingError that says what to change."""
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        if isinstance(error, TrainingError) or not ran_out_of_memory(error):
            raise
        raise TrainingError(f"out of memory ({first_line(error)[:200]}).\n{MEMORY_FIX}") from None
