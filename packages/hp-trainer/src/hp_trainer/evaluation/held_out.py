"""A run's scores on generated answers to its held-out records."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from statistics import fmean
from typing import Any

from hp_base import InputError, mode_for
from hp_data import Dataset, Record, digests_of
from hp_eval import (
    EvaluationSet,
    WeightedScorer,
    for_report,
    image_files,
    outcome,
    questions_of,
    read_lines,
    scores_of,
)
from hp_sampling import Completion, Scorer
from hp_trainer.checkpoint.state import write_versioned
from hp_trainer.choices.survey import spread
from hp_trainer.config.schema import Config
from hp_trainer.data.dataset import TrainingData
from hp_trainer.data.loader import DataLoader
from hp_trainer.errors import ScoringFailed
from hp_trainer.folder.files import RunFolder
from hp_trainer.folder.labels import save_labels


@dataclass(frozen=True)
class HeldOut:
    """The questions that each evaluation answers, and the functions that score the answers."""

    questions: EvaluationSet  # with the algorithm's functions, and then the further metrics
    metrics: list[str]  # the short names of those in `eval.metrics`, or of those that suit the references
    own: WeightedScorer | None  # the algorithm's
    dataset: Dataset

    @classmethod
    def of(
        cls,
        config: Config,
        data: TrainingData,
        scorer: Scorer,
        own: WeightedScorer | None,
    ) -> "HeldOut | None":
        dataset = data.dataset
        count, is_recall = config.eval.in_training, not len(dataset.eval_records)
        if not (count or scorer.functions or (own and not is_recall)) or (count == 0 and not own):
            return None
        if is_recall and not count:
            raise InputError(
                "eval.metrics needs evaluation data.\nSet data.eval_source or data.eval_fraction."
            )
        names, functions = list(scorer.functions), own.scorer.functions if own else {}
        taken = {"loss", "total_loss", *(own.metric_signs if own else ())}
        for name, function in scorer.functions.items():
            if name in taken or functions.get(name, function) is not function:
                raise InputError(
                    f"eval.metrics has a function named {name}, and that name is taken.\nRename it."
                )
        scorer.functions = functions | scorer.functions
        prompt_format = data.prompt_format
        most = config.eval.max_records
        numbers = (
            spread(dataset.records, most or len(dataset.records))
            if is_recall
            else DataLoader(dataset).held_out(most)
        )
        records = dataset.eval_corpus.read(spread(numbers, count or len(numbers)), prompt_format.settings)
        # Pairs that differ only in their rejected answers ask one question.
        once = {digests_of(replace(one, rejected=None), prompt_format.settings).copy: one for one in records}

        def leaves_out(start: Record) -> bool:
            """An algorithm's functions score a record's last turn, so earlier calls are no questions then."""
            return bool(own or (dataset.held_out and dataset.was_trained(start)))

        # A run that an earlier release began may have held out prompts that it trains on.
        unseen = [record for record in once.values() if not dataset.was_trained(record)]
        questions = questions_of(unseen or once.values(), prompt_format, scorer, leaves_out)
        if not questions:
            raise InputError(
                "every evaluation record is labelled bad, so none has a reference.\nHold more out."
            )
        limit = config.asked_token_limit
        if own:
            found = EvaluationSet.of(questions, scorer, limit, own.turns, own.columns, player=own.player)
        else:
            found = EvaluationSet.of(questions, scorer, limit, labels=data.labels)
        return cls(found, names if scorer.functions else list(found.signs), own, dataset)

    @property
    def metric_signs(self) -> dict[str, int]:
        """1 for each of `score`'s metrics where higher is better, and -1 for the others."""
        signs = {name: sign for name, sign in self.questions.signs.items() if name in self.metrics}
        return signs | (self.own.metric_signs if self.own else {})

    @property
    def scorer(self) -> Scorer:
        return self.questions.scorer

    def score(
        self,
        completions: Sequence[Completion],
        logprobs: Sequence[Sequence[float]],
        folder: RunFolder,
        step: int,
    ) -> dict[str, float]:
        """Write a step's answers, and return each function's mean. `logprobs` are those of any labels."""
        if (labels := self.questions.labels) and self.dataset.held_out:
            labels = labels.calibrated(logprobs, [one.reference for one in self.questions.questions])
            save_labels(folder.path, labels, folder.data_mode, step)
        probabilities = list(map(labels.probabilities, logprobs)) if labels else []
        try:
            lines = self.questions.score(completions, folder.answers(step), folder.data_mode, probabilities)
        except InputError as error:
            raise ScoringFailed(str(error)) if self.own or step else error from error.__cause__
        scores = {name: scores_of(lines, name) for name in self.metrics}
        scores |= self.own.metrics([line["scores"] for line in lines]) if self.own else {}
        return {name: fmean(values) for name, values in scores.items() if values}

    def summarize(self, folder: RunFolder, step: int) -> None:
        """Write the summary of a step's answers, beside those from before training if they are comparable."""
        lines, base = read_lines(folder.answers(step)), read_lines(folder.answers(0))

        def asked(some: Sequence[dict[str, Any]]) -> list[object]:
            return [(line["messages"], line["reference"], list(line["scores"])) for line in some]

        if lines and lines[0]["scores"].keys() == self.questions.signs.keys():
            base = base if asked(base) == asked(lines) else []
            signs = self.questions.signs | (self.own.signs if self.own else {})
            trained_on = self.dataset.trained_on if len(self.dataset.eval_records) else len(lines)
            found = outcome(lines, base, signs, self.dataset.held_out, trained_on)
            shown = for_report(step, lines, base, signs, self.questions.questions)
            mode = folder.data_mode & mode_for(image_files(self.questions.questions), folder.path)
            write_versioned(folder.scores, found | shown, mode)
