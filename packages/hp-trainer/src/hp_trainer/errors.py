"""The exceptions that hp raises on purpose, and how their messages are shown."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

RESUMES = "The same command resumes from the last checkpoint."
MEMORY_FIX = (
    "Lower training.micro_batch_tokens or data.max_seq_len, set model.activation_checkpointing=offload, "
    "train fewer weights with lora.rank=16, or shard over more devices."
)
# With those that reorder text, and the surrogates that stand for a file name's undecodable bytes.
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


class InputError(ValueError):
    """The input is bad, and a command exits with 2. The message gives the place, the cause and the fix."""


class NeedsPostTraining(InputError):
    """The data holds preferences or labels, which fine-tuning does not learn from."""


class TrainingError(RuntimeError):
    """Training cannot go on, and a command exits with 1. The run's checkpoints are intact."""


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


def first_line(error: BaseException, *, named: bool = False) -> str:
    """Return the first line of an error's message, after the error's type if `named`."""
    line, kind = str(error).strip().partition("\n")[0], type(error).__name__
    return f"{kind}: {line}" if named and line else line or kind


def ran_out_of_memory(error: BaseException) -> bool:
    said = str(error)
    return isinstance(error, MemoryError) or "out of memory" in said or "can't allocate memory" in said


def printable(text: str) -> str:
    """Return the text with its control characters escaped, but for tabs and newlines.

    hp-data has the same function, and importing that package would load torch.
    """
    return _CONTROL.sub(lambda found: found[0].encode("unicode_escape").decode(), text)


def labelled(label: str, text: str) -> str:
    """Return a message with its label in front, its further lines indented, printable and without secrets."""
    return f"{label}: " + printable(without_secrets(text)).replace("\n", "\n" + " " * (len(label) + 2))


def without_secrets(text: str) -> str:
    """Remove passwords, tokens and signatures from the URLs in a text. hp's own queries hold none."""
    text = re.sub(r"(?<=://)[^/\s'\"]*@", "", text)
    return re.sub(r"(\b(?!iceberg:|hf:|file:)[a-z][a-z0-9]*://[^\s?'\"]+)\?[^\s'\"]*=[^\s'\"]*", r"\1", text)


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
