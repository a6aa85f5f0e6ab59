"""A run's reward functions, and the training records that they see."""

import json
from collections.abc import Sequence
from functools import cached_property
from typing import cast

from hp_base import InputError, digest
from hp_data import StreamedDataset
from hp_eval import (
    EPISODE_ARGUMENTS,
    Question,
    WeightedScorer,
    check_scorer,
    column_names,
    columns_of,
    has_turns,
)
from hp_post_train.config import NO_REWARDS, PostTrainConfig
from hp_post_train.episodes.player import StagePlayer, refuse_placeholder
from hp_sampling import BUILT_IN, Completion, Logged, ScoringError, can_score
from hp_trainer import RunContext, ScoringFailed

Scores = dict[str, list[float | None]]
_MADE_UP = "The answer is 1."
_SHOWN, _QUOTED = 3, 60  # records in a caution, and characters of each


class Rewards:
    """Rank 0 scores each step's completions in one call, so no function can tell how many ranks there are.

    Every rank makes it, which loads the functions and tries them on the first record.
    """

    def __init__(self, config: PostTrainConfig, run: RunContext, player: StagePlayer | None) -> None:
        functions, dataset, self._run = run.functions["grpo.rewards"], run.dataset, run
        for entry in functions:
            refuse_placeholder(entry, "grpo.rewards")
        own = player.rewards if player else []
        if not (functions or own):
            raise InputError(NO_REWARDS)
        scorer, on_first_rank = run.scorer_of([*functions, *own]), run.mesh.on_first_rank
        numbers = dataset.records.tolist() if player or run.mesh.rank == 0 else []
        records = zip(numbers, dataset.corpus.read(numbers, dataset.config), strict=True)
        self._questions = {
            number: Question.of(one, run.prompt_format, encode=False) for number, one in records
        }
        questions = self._questions.values()
        turns, columns = on_first_rank(lambda: (has_turns(questions), column_names(questions)))
        scorer.relay = player.relay if player else None
        weights = dict(zip(scorer.functions, [*config.grpo.weights, *(1.0 for _ in own)], strict=True))
        self.scorer = WeightedScorer("reward", scorer, weights, turns, columns, player)
        on_first_rank(lambda: self._try_out(config.grpo.group_size, player))
        rows = (json.dumps([one.written, one.record.columns], default=repr) for one in questions)
        self.identity = {
            "rewards": list(weights),
            "columns": on_first_rank(lambda: digest([*map(digest, rows)])),
        }

    def __call__(self, records: Sequence[int], completions: Sequence[Completion]) -> tuple[Scores, Logged]:
        """Return each function's scores of the completions, each to the record of that number."""

        def score() -> tuple[Scores, Logged]:
            try:
                return self._scores(self.questions(records), completions), self.scorer.scorer.logged
            except ScoringError as error:
                raise ScoringFailed(str(error)) from error

        return cast(tuple[Scores, Logged], self._run.score(score))

    def questions(self, records: Sequence[int]) -> list[Question]:
        """Return the questions of a step's records. Of a stream, only the head was read ahead."""
        dataset, known = self._run.dataset, self._questions
        if isinstance(dataset, StreamedDataset):
            form = self._run.prompt_format
            known = {one: Question.of(dataset.record(one), form, encode=False) for one in set(records)}
        return [known[record] for record in records]

    def _try_out(self, count: int, player: StagePlayer | None) -> None:
        """Refuse functions that cannot score `count` answers to the first record."""
        first, *_ = questions = list(self._questions.values())
        check_scorer(self.scorer.scorer, questions, EPISODE_ARGUMENTS if player else ())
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
        if player:  # A made-up episode would lack the turns and the state that the functions are written for.
            return player.check(questions)
        text = first.reference or _MADE_UP
        ids = first.prompt_format.tokenizer.encode(text, add_special_tokens=False)
        self._scores([first] * count, [Completion(text, ids, [], "stop", [])] * count)

    def cautions(self) -> list[str]:
        """Return a line for each built-in function that cannot score some records, on rank 0."""
        return [
            f"the reward {name} cannot judge the answers of {len(some):,} of {len(self._questions):,} "
            f"records, and gives their completions no score: {'; '.join(map(_quoted, some[:_SHOWN]))}"
            + ("; and others" if len(some) > _SHOWN else "")
            for name, some in self._unscorable.items()
            if some
        ]

    def _scores(self, questions: Sequence[Question], completions: Sequence[Completion]) -> Scores:
        replies = [(one, question.read(one)) for question, one in zip(questions, completions, strict=True)]
        columns = columns_of(questions, replies, self.scorer.turns, self.scorer.columns)
        return self.scorer.scorer(columns, [question.place for question in questions])

    @cached_property
    def _unscorable(self) -> dict[str, list[Question]]:
        """The records to which each built-in function gives no score, whatever their completions are."""
        return {
            name: [one for one in self._questions.values() if not can_score(name, one.reference)]
            for name, function in self.scorer.scorer.functions.items()
            if function is BUILT_IN.get(name)
        }


def _quoted(question: Question) -> str:
    """Return the end of a record's reference, where its final answer is, and the record's place."""
    text = question.reference
    shown = "no answer" if text is None else repr(text if len(text) <= _QUOTED else f"...{text[-_QUOTED:]}")
    return f"{shown} in {question.place}"
