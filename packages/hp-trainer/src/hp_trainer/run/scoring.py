"""A run's scores on generated answers to its held-out records."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from statistics import fmean
from typing import Any

from hp_base import InputError
from hp_data import Dataset, Record, digests_of
from hp_sampling import Completion, Scorer
from hp_trainer.checkpoint.durable import write_versioned
from hp_trainer.config.schema import Config
from hp_trainer.data.dataset import TrainingData
from hp_trainer.data.loader import DataLoader
from hp_trainer.errors import RewardError
from hp_trainer.evaluation.answers import for_report, outcome, read_lines, scores_of, signs_of
from hp_trainer.evaluation.evaluation_set import EvaluationSet, questions_of
from hp_trainer.evaluation.rewards import RewardFunctions
from hp_trainer.run.folder.files import RunFolder
from hp_trainer.trainer.sampling.ranks import prompter_of


@dataclass(frozen=True)
class HeldOut:
    """The questions that each evaluation answers, and the functions that score the answers."""

    questions: EvaluationSet  # with the rewards, and then the further metrics
    metrics: list[str]  # the short names of those in `eval.metrics`
    rewards: RewardFunctions | None
    dataset: Dataset

    @classmethod
    def of(
        cls,
        config: Config,
        data: TrainingData,
        metrics: Sequence[str | Callable[..., Any]],
        rewards: RewardFunctions | None = None,
    ) -> "HeldOut | None":
        dataset = data.dataset
        if not (metrics or (rewards and len(dataset.eval_records))):
            return None
        if not len(dataset.eval_records):
            raise InputError(
                "eval.metrics needs evaluation data.\nSet data.eval_source or data.eval_fraction."
            )
        scorer = Scorer(metrics, config.training.timeout_seconds)
        names, own = list(scorer.functions), rewards.scorer.functions if rewards else {}
        taken = {"loss", "total_loss", *(["reward"] if rewards else [])}
        for name in (
            name for name, f in scorer.functions.items() if name in taken or own.get(name, f) is not f
        ):
            raise InputError(f"eval.metrics has a function named {name}, and that name is taken.\nRename it.")
        scorer.functions = own | scorer.functions
        prompter = prompter_of(data.preprocessor, dataset.system_prompt)
        records = dataset.eval_corpus.read(
            DataLoader(dataset).held_out(config.eval.max_records), prompter.settings
        )
        # Pairs that differ only in their rejected answers ask one question.
        once = {digests_of(replace(one, rejected=None), prompter.settings).copy: one for one in records}

        def leaves_out(start: Record) -> bool:
            """A reward is for a record's last turn, so earlier calls are no questions beside one."""
            return bool(rewards or (dataset.held_out and dataset.was_trained(start)))

        # A run that an earlier release began may have held out prompts that it trains on.
        unseen = [record for record in once.values() if not dataset.was_trained(record)]
        questions = questions_of(unseen or once.values(), prompter, scorer, leaves_out)
        if not questions:
            raise InputError(
                "every evaluation record is labelled bad, so none has a reference.\nHold more out."
            )
        form = (rewards.turns, rewards.names) if rewards else (None, [])
        return cls(EvaluationSet.of(questions, scorer, config, *form), names, rewards, dataset)

    @property
    def scorer(self) -> Scorer:
        return self.questions.scorer

    def score(self, completions: Sequence[Completion], folder: RunFolder, step: int) -> dict[str, float]:
        """Write a step's answers, and return each function's mean."""
        try:
            lines = self.questions.score(completions, folder.answers(step), folder.data_mode)
        except InputError as error:
            # After a RewardError, the loop saves the step.
            raise RewardError(str(error)) if self.rewards or step else error from error.__cause__
        scores = {name: scores_of(lines, name) for name in self.metrics}
        if self.rewards:
            totals = (self.rewards.total(line["scores"]) for line in lines)
            scores["reward"] = [total for total in totals if total is not None]
            scores |= {f"reward/{name}": scores_of(lines, name) for name in self.rewards.weights}
        return {name: fmean(values) for name, values in scores.items() if values}

    def summarize(self, folder: RunFolder, step: int) -> None:
        """Write the summary of a step's answers, beside those from before training if they are comparable."""
        lines, base = read_lines(folder.answers(step)), read_lines(folder.answers(0))

        def asked(some: Sequence[dict[str, Any]]) -> list[object]:
            return [(line["messages"], line["reference"], list(line["scores"])) for line in some]

        if lines and lines[0]["scores"].keys() == self.scorer.functions.keys():
            base = base if asked(base) == asked(lines) else []
            signs = signs_of(self.scorer) | (self.rewards.signs if self.rewards else {})
            found = outcome(lines, base, signs, self.dataset.held_out, self.dataset.trained_on)
            write_versioned(folder.scores, found | for_report(step, lines, base, signs), folder.data_mode)
