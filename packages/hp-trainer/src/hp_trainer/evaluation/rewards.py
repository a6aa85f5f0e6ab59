"""A run's reward functions, and the training records that they see."""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from hp_sampling import BUILT_IN, Completion, Prompt, Scorer, ScoringError
from hp_trainer.checkpoint.identity import digest
from hp_trainer.config.schema import Config
from hp_trainer.data.dataset import TrainingData
from hp_trainer.errors import InputError, RewardError
from hp_trainer.evaluation.questions import Question, check_scorer, columns_of, has_turns
from hp_trainer.runtime.mesh import HostGroup
from hp_trainer.trainer.sampling.ranks import prompter_of

Scores = dict[str, list[float | None]]
Function = str | Callable[..., Any]
_MADE_UP = "The answer is 1."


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
        scorer, dataset, questions = Scorer(functions), data.dataset, {}
        if rank == 0:
            prompter, numbers = prompter_of(data.preprocessor), dataset.records.tolist()
            for number, record in zip(numbers, dataset.corpus.read(numbers, dataset.config), strict=True):
                questions[number] = Question(record, Prompt(record.prompt_ids), prompter.reference(record))
        return cls(scorer, dict(zip(scorer.functions, wanted.weights, strict=True)), questions)

    def try_out(self, data: TrainingData, count: int) -> None:
        """Refuse functions that cannot score `count` answers to the first record. Rank 0 calls this."""
        questions, (number, first) = list(self.questions.values()), next(iter(self.questions.items()))
        check_scorer(self.scorer, questions)
        comparing = [name for name, f in self.scorer.functions.items() if f is BUILT_IN.get(name)]
        if all(question.reference is None for question in questions) and (
            names := set(comparing) - {"json_valid"}
        ):
            raise InputError(
                f"the reward {min(names)} compares with a record's answer, and no record has one.\n"
                "Name its column in data.columns.assistant, or use a reward function of your own."
            )
        text = first.reference or _MADE_UP
        ids = data.preprocessor.tokenizer.encode(text, add_special_tokens=False)
        self._scores([number] * count, [Completion(text, ids, [], "stop", [])] * count)

    def score(self, ranks: HostGroup, records: Sequence[int], completions: Sequence[Completion]) -> Scores:
        """Return each function's scores, on every rank."""
        try:
            return ranks.on_each_rank(lambda: {} if ranks.rank else self._scores(records, completions))[0]
        except ScoringError as error:
            raise RewardError(str(error)) from error

    def total(self, scores: Mapping[str, float | None]) -> float:
        """Return one completion's reward."""
        return sum(weight * (scores[name] or 0.0) for name, weight in self.weights.items())

    def identity(self) -> str:
        """Return a digest of all that the functions see of the records. Rank 0 calls this."""
        rows = (json.dumps([q.reference, q.record.columns], default=repr) for q in self.questions.values())
        return digest(list(map(digest, rows)))

    def _scores(self, records: Sequence[int], completions: Sequence[Completion]) -> Scores:
        questions = [self.questions[record] for record in records]
        texts, ids = [one.text for one in completions], [one.token_ids for one in completions]
        columns = {name: [None] * len(records) for name in self._names} | columns_of(
            questions, texts, ids, self._turns
        )
        return self.scorer(columns, [str(question.record.origin) for question in questions])

    @cached_property
    def _names(self) -> list[str]:
        """Every step has all the columns and one form, whichever records it happens to hold."""
        return list(
            dict.fromkeys(str(name) for one in self.questions.values() for name in one.record.columns)
        )

    @cached_property
    def _turns(self) -> bool:
        return has_turns(self.questions.values())
