"""A run's scores on generated answers to its held-out records."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any

from hp_sampling import Completion, Scorer
from hp_trainer.config.schema import Config
from hp_trainer.data.dataset import TrainingData
from hp_trainer.data.loader import DataLoader
from hp_trainer.errors import InputError
from hp_trainer.evaluation.answers import read_lines, score_into, scores_of, signs_of, write_summary
from hp_trainer.evaluation.questions import Question, as_questions, check_scorer
from hp_trainer.run.folder.files import RunFolder
from hp_trainer.trainer.sampling.ranks import prompter_of


@dataclass(frozen=True)
class HeldOut:
    """The questions that each evaluation answers, and the functions that score the answers."""

    questions: list[Question]
    scorer: Scorer

    @classmethod
    def of(
        cls, config: Config, data: TrainingData, metrics: Sequence[str | Callable[..., Any]]
    ) -> "HeldOut | None":
        if not metrics:
            return None
        if not len(data.dataset.eval_records):
            raise InputError(
                "eval.metrics needs evaluation data.\nSet data.eval_source or data.eval_fraction."
            )
        scorer, prompter = Scorer(metrics), prompter_of(data.preprocessor, data.dataset.system_prompt)
        if "loss" in scorer.functions:
            raise InputError("eval.metrics has a function named loss, and eval/loss is taken.\nRename it.")
        numbers = DataLoader(data.dataset).held_out(config.eval.max_records)
        questions = as_questions(data.dataset.eval_corpus.read(numbers, prompter.settings), prompter)
        check_scorer(scorer, questions)
        return cls(questions, scorer)

    def score(self, completions: Sequence[Completion], folder: RunFolder, step: int) -> dict[str, float]:
        """Write a step's answers, and return each function's mean."""
        lines = score_into(folder.answers(step), self.scorer, self.questions, completions)
        scores = {name: scores_of(lines, name) for name in self.scorer.functions}
        return {name: fmean(values) for name, values in scores.items() if values}

    def summarize(self, folder: RunFolder, step: int) -> None:
        """Write the summary of a step's answers, beside those from before training if they are comparable."""
        lines, base = read_lines(folder.answers(step)), read_lines(folder.answers(0))

        def asked(some: Sequence[dict[str, Any]]) -> list[object]:
            return [(line["messages"], line["reference"], list(line["scores"])) for line in some]

        if lines and lines[0]["scores"].keys() == self.scorer.functions.keys():
            base = base if asked(base) == asked(lines) else []
            write_summary(folder.scores, step, lines, base, signs_of(self.scorer))
