"""A run's scores on generated answers to its held-out records."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any

from hp_sampling import Completion, Scorer
from hp_trainer.config.schema import Config
from hp_trainer.data.dataset import TrainingData
from hp_trainer.data.loader import DataLoader
from hp_trainer.errors import InputError, RewardError
from hp_trainer.evaluation.answers import read_lines, score_into, scores_of, signs_of, write_summary
from hp_trainer.evaluation.questions import Question, as_questions, check_scorer
from hp_trainer.evaluation.rewards import RewardFunctions
from hp_trainer.run.folder.files import RunFolder
from hp_trainer.trainer.sampling.ranks import prompter_of


@dataclass(frozen=True)
class HeldOut:
    """The questions that each evaluation answers, and the functions that score the answers."""

    questions: list[Question]
    scorer: Scorer  # the rewards, and then the further metrics
    metrics: list[str]  # the short names of those in `eval.metrics`
    rewards: RewardFunctions | None

    @classmethod
    def of(
        cls,
        config: Config,
        data: TrainingData,
        metrics: Sequence[str | Callable[..., Any]],
        rewards: RewardFunctions | None = None,
    ) -> "HeldOut | None":
        if not (metrics or (rewards and len(data.dataset.eval_records))):
            return None
        if not len(data.dataset.eval_records):
            raise InputError(
                "eval.metrics needs evaluation data.\nSet data.eval_source or data.eval_fraction."
            )
        scorer, prompter = Scorer(metrics), prompter_of(data.preprocessor, data.dataset.system_prompt)
        names, own = list(scorer.functions), rewards.scorer.functions if rewards else {}
        taken = {"loss", "total_loss", *(["reward"] if rewards else [])}
        for name in (
            name for name, f in scorer.functions.items() if name in taken or own.get(name, f) is not f
        ):
            raise InputError(f"eval.metrics has a function named {name}, and that name is taken.\nRename it.")
        scorer.functions = own | scorer.functions
        numbers = DataLoader(data.dataset).held_out(config.eval.max_records)
        questions = as_questions(data.dataset.eval_corpus.read(numbers, prompter.settings), prompter)
        check_scorer(scorer, questions)
        return cls(questions, scorer, names, rewards)

    def score(self, completions: Sequence[Completion], folder: RunFolder, step: int) -> dict[str, float]:
        """Write a step's answers, and return each function's mean."""
        try:
            lines = score_into(folder.answers(step), self.scorer, self.questions, completions)
        except InputError as error:
            raise RewardError(str(error)) if self.rewards else error from error.__cause__
        scores = {name: scores_of(lines, name) for name in self.metrics}
        if self.rewards:
            scores["reward"] = [self.rewards.total(line["scores"]) for line in lines]
            scores |= {f"reward/{name}": scores_of(lines, name) for name in self.rewards.weights}
        return {name: fmean(values) for name, values in scores.items() if values}

    def summarize(self, folder: RunFolder, step: int) -> None:
        """Write the summary of a step's answers, beside those from before training if they are comparable."""
        lines, base = read_lines(folder.answers(step)), read_lines(folder.answers(0))

        def asked(some: Sequence[dict[str, Any]]) -> list[object]:
            return [(line["messages"], line["reference"], list(line["scores"])) for line in some]

        if lines and lines[0]["scores"].keys() == self.scorer.functions.keys():
            base = base if asked(base) == asked(lines) else []
            write_summary(folder.scores, step, lines, base, signs_of(self.scorer))
