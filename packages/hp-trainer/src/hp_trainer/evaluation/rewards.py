"""A run's reward functions, and the training records that they see."""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from hp_base import InputError
from hp_sampling import BUILT_IN, Completion, Scorer, ScoringError, can_score, total_reward
from hp_trainer.checkpoint.identity import digest
from hp_trainer.config.schema import Config
from hp_trainer.data.dataset import TrainingData
from hp_trainer.errors import RewardError
from hp_trainer.evaluation.answers import signs_of
from hp_trainer.evaluation.questions import Question, check_scorer, column_names, columns_of, has_turns
from hp_trainer.trainer.sampling.ranks import prompter_of

Scores = dict[str, list[float | None]]
Function = str | Callable[..., Any]
_MADE_UP = "The answer is 1."
_SHOWN, _QUOTED = 3, 60  # records in a caution, and characters of each


@dataclass(frozen=True)
class RewardFunctions:
    """Rank 0 scores each step's completions in one call, so no function can tell how many ranks there are."""

    scorer: Scorer
    weights: dict[str, float]  # by short name
    questions: Mapping[int, Question]  # by record; only rank 0 has them

    @classmethod
    def of(
        cls, config: Config, data: TrainingData, given: Mapping[str, Sequence[Function]], rank: int
    ) -> "RewardFunctions | None":
        """Load the functions. `given` has the entries of the keys that hold function objects."""
        if not (wanted := config.needs.rewards):
            return None
        functions = given.get(wanted.key, wanted.functions)
        if lost := next((one for one in functions if isinstance(one, str) and one.startswith("<")), None):
            raise InputError(
                f"{wanted.key}: {lost} stands for a function that was given from Python.\n"
                "Give it again there, or name it as module:name or path/file.py:name."
            )
        scorer, dataset, questions = Scorer(functions, config.training.timeout_seconds), data.dataset, {}
        if rank == 0:
            prompter, numbers = prompter_of(data.preprocessor), dataset.records.tolist()
            for number, record in zip(numbers, dataset.corpus.read(numbers, dataset.config), strict=True):
                questions[number] = Question.of(record, prompter, encode=False)
        return cls(scorer, dict(zip(scorer.functions, wanted.weights, strict=True)), questions)

    def try_out(self, data: TrainingData, count: int) -> None:
        """Refuse functions that cannot score `count` answers to the first record. Rank 0 calls this."""
        questions, (number, first) = list(self.questions.values()), next(iter(self.questions.items()))
        check_scorer(self.scorer, questions)
        for name, unscorable in self._unscorable.items():
            if len(unscorable) < len(questions):
                continue
            if all(question.reference is None for question in questions):
                raise InputError(
                    f"the reward {name} compares with a record's answer, and no record has one.\n"
                    "Name its column in data.columns.assistant, or use a reward function of your own."
                )
            example = next(question for question in questions if question.reference is not None)
            raise InputError(
                f"the reward {name} can score no record, since it cannot judge their answers, such as "
                f"{_quoted(example)}.\n"
                "Name another column in data.columns.assistant, or use a reward that suits these answers."
            )
        text = first.reference or _MADE_UP
        ids = data.preprocessor.tokenizer.encode(text, add_special_tokens=False)
        self._scores([number] * count, [Completion(text, ids, [], "stop", [])] * count)

    def cautions(self) -> list[str]:
        """Return a line for each built-in function that cannot score some records. Rank 0 calls this."""
        return [
            f"the reward {name} cannot judge the answers of {len(some):,} of {len(self.questions):,} "
            f"records, and gives their completions no score: {'; '.join(map(_quoted, some[:_SHOWN]))}"
            + ("; and others" if len(some) > _SHOWN else "")
            for name, some in self._unscorable.items()
            if some
        ]

    def score(self, records: Sequence[int], completions: Sequence[Completion]) -> Scores:
        """Return each function's scores. Rank 0 calls this."""
        try:
            return self._scores(records, completions)
        except ScoringError as error:
            raise RewardError(str(error)) from error

    def total(self, scores: Mapping[str, float | None]) -> float | None:
        """Return one completion's reward, or None if no function scored it."""
        return total_reward((scores[name] for name in self.weights), self.weights.values())

    @property
    def signs(self) -> dict[str, int]:
        """1 for each function whose scores training raises, and -1 for one whose scores it lowers."""
        return signs_of(self.scorer) | {name: 1 if w > 0 else -1 for name, w in self.weights.items() if w}

    def identity(self) -> str:
        """Return a digest of all that the functions see of the records. Rank 0 calls this."""
        rows = (json.dumps([q.written, q.record.columns], default=repr) for q in self.questions.values())
        return digest(list(map(digest, rows)))

    def _scores(self, records: Sequence[int], completions: Sequence[Completion]) -> Scores:
        questions = [self.questions[record] for record in records]
        replies = [(one, question.read(one)) for question, one in zip(questions, completions, strict=True)]
        columns = columns_of(questions, replies, self.turns, self.names)
        return self.scorer(columns, [question.place for question in questions])

    @cached_property
    def names(self) -> list[str]:
        """Every step has all the columns and one form, whichever records it happens to hold."""
        return column_names(self.questions.values())

    @cached_property
    def turns(self) -> bool:
        """Whether the functions get turns, and not strings."""
        return has_turns(self.questions.values())

    @cached_property
    def _unscorable(self) -> dict[str, list[Question]]:
        """The records to which each built-in function gives no score, whatever their completions are."""
        return {
            name: [one for one in self.questions.values() if not can_score(name, one.reference)]
            for name, function in self.scorer.functions.items()
            if function is BUILT_IN.get(name)
        }


def _quoted(question: Question) -> str:
    """Return the end of a record's reference, where its final answer is, and the record's place."""
    text = question.reference
    shown = "no answer" if text is None else repr(text if len(text) <= _QUOTED else f"...{text[-_QUOTED:]}")
    return f"{shown} in {question.place}"
