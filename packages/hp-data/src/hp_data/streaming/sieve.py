"""What becomes of a streamed row: whether it is held out, and else its samples."""

from functools import cached_property
from typing import Literal, NamedTuple

import numpy as np
from transformers import PreTrainedTokenizerBase

from hp_base import seed_of
from hp_data.config import DataConfig
from hp_data.dataset.prompts import PROMPT, Digests, PromptSet, Use, digests_of
from hp_data.encoding.encoder import Encoder, Flag
from hp_data.encoding.post_training import encoder_for
from hp_data.errors import DataError, RecordError, bad_record
from hp_data.parsing.reading import parser_for
from hp_data.schema import Origin, Sample
from hp_data.sources.rows import Row

Fate = Literal["kept", "cut", "held_out", "dropped", "skipped", "refused"]


class Sifted(NamedTuple):
    """A row's fate, and its content where this rank has that."""

    fate: Fate
    tokens: int = 0
    sample_count: int = 0
    origin: Origin | None = None
    problem: str = ""
    samples: tuple[Sample, ...] = ()
    row: Row | None = None  # where reward functions will see its columns

    def outline(self) -> "Sifted":
        """Return what every rank must know of it."""
        is_usual = self.fate in ("kept", "held_out")
        return Sifted(*self[:3]) if is_usual else self._replace(samples=(), row=None)


def is_held_out(digests: Digests, config: DataConfig) -> bool:
    """Return whether the hash of a record's prompt falls within `eval_fraction`. It must never change."""
    turns, _ = digests.prompts[digests.uses.index(Use.MAIN)]
    return seed_of(turns, config.seed, "held out", size=8) < config.eval_fraction * 2**64


class Sieve:
    """It also holds out the records that would teach one of the `unseen` prompts, which are evaluated."""

    def __init__(
        self, tokenizer: PreTrainedTokenizerBase, config: DataConfig, unseen: PromptSet, vocabulary: int
    ) -> None:
        self._tokenizer, self._config, self._unseen, self._vocabulary = tokenizer, config, unseen, vocabulary
        self._parser = parser_for(config)

    @cached_property
    def _encoder(self) -> Encoder:
        return encoder_for(self._tokenizer, self._config)

    def __call__(self, shard: Origin, row: Row) -> Sifted:
        origin = row.place_in(shard)
        try:
            return self._sift(row, origin)
        except RecordError as error:
            if self._config.on_error == "skip":
                return Sifted("skipped", origin=origin, problem=str(error))
            return Sifted("refused", origin=origin, problem=str(bad_record(origin, str(error))))
        except DataError as error:  # It is raised when its turn comes, however far ahead it was read.
            return Sifted("refused", origin=origin, problem=str(error))
        finally:
            if self._config.media:
                self._config.media.files_seen()

    def _sift(self, row: Row, origin: Origin) -> Sifted:
        config, record = self._config, self._parser.parse(row.value, origin, row.noted)
        encoded = self._encoder(record)
        if not (samples := encoded.samples):
            return Sifted("dropped", origin=origin)
        if config.eval_fraction or len(self._unseen.table):
            digests = digests_of(record, config, [one.digest for one in samples[-1].media])
            if is_held_out(digests, config) or self._unseen.holds(np.array(digests.prompts, PROMPT)).any():
                return Sifted("held_out", origin=origin)
        if (largest := max(int(sample.input_ids.max()) for sample in samples)) >= self._vocabulary:
            raise RecordError(
                f"it holds the token {largest}, and the model embeds only {self._vocabulary}.\nRemove that."
            )
        fate: Fate = "cut" if Flag.TOO_LONG in encoded.flags else "kept"
        columns = row if config.learn_from == "prompts" else None
        return Sifted(fate, sum(map(len, samples)), len(samples), origin, "", tuple(samples), columns)
