"""Which evaluation is a run's best so far, for `checkpoint.export=best` and for early stopping."""

import difflib
import math
from collections.abc import Mapping
from dataclasses import dataclass, replace

from hp_base import InputError, digest
from hp_sampling import BUILT_IN
from hp_trainer.algorithm import Algorithm
from hp_trainer.callback import RunCallback, RunState
from hp_trainer.checkpoint.state import Progress
from hp_trainer.config.schema import Config
from hp_trainer.config.sections.evaluation import OF_THE_ENDPOINT
from hp_trainer.data.dataset import TrainingData
from hp_trainer.evaluation.held_out import HeldOut

_IDLE_EVALUATIONS, _CLEAR_FALL, _CLEAR_RISE = 2, 0.01, 1.1


@dataclass(frozen=True)
class Best(RunCallback):
    """The evaluation before training does not count, since there is nothing of it to export."""

    metric: str
    # 1 if higher is better, and -1 if lower is: for each known metric without `eval/`, and `metric` first.
    signs: Mapping[str, int]
    wanted: bool
    patience: int | None
    measured_as: str  # for `Progress.best_of`
    is_score: bool  # If so, an evaluation lacks it when no answer was scored.
    may_come_later: bool  # An algorithm's own functions may begin to score once the answers improve.
    later_on_tie: bool
    stops_early: bool  # `training.stop_early`, which a patience of the user's replaces

    @classmethod
    def of(
        cls, config: Config, data: TrainingData, held_out: HeldOut | None, algorithm: Algorithm | None
    ) -> "Best":
        """Refuse a metric whose direction is not known. Without an app's `algorithm`, the run is SFT."""
        name, dataset = config.checkpoint.best_metric.removeprefix("eval/"), data.dataset
        sources = dataset.eval_corpus.names if len(dataset.eval_corpus.names) > 1 else []
        signs = dict.fromkeys(["loss", *(f"loss/{source}" for source in sources)], -1)
        if algorithm:
            signs |= {own: 1 if greater else -1 for own, greater in algorithm.greater_is_better.items()}
        signs |= (scores := held_out.metric_signs if held_out else {})
        exports, patience = config.checkpoint.export == "best", config.training.early_stopping_patience
        wanted = exports or bool(patience) or config.training.stop_early
        if name not in signs and not algorithm:
            raise _not_logged(config.checkpoint.best_metric, [f"eval/{known}" for known in signs])
        if name not in signs and wanted and not name.endswith("loss"):
            raise InputError(
                f"{_not_logged(config.checkpoint.best_metric, [f'eval/{known}' for known in signs])}\n"
                "If your own algorithm logs it, say which way is better in its `greater_is_better`."
            )
        how: list[object] = [name, exports, dataset.eval_corpus.digest(dataset.eval_records)]
        if held_out and (name in held_out.scorer.functions or held_out.own):
            sampled = config.generation.model_dump(exclude={"batch_size", "cache_gb", *OF_THE_ENDPOINT})
            how += [config.eval.max_records, sampled]
            how += filter(None, [config.eval.in_training, data.labels and data.labels.names])
        else:
            how.append(config.training.eval_iters)
        measured_as = "" if exports and name == "loss" else digest(how)
        is_own = bool(held_out and held_out.own and name in held_out.own.metric_signs)
        return cls(
            metric=f"eval/{name}",
            signs={name: signs.get(name, -1)} | signs,
            wanted=wanted,
            patience=patience,
            measured_as=measured_as,
            is_score=name in scores,
            may_come_later=is_own,
            later_on_tie=config.checkpoint.later_on_tie,
            stops_early=config.training.stop_early and not patience,
        )

    @property
    def sign(self) -> int:
        return self.signs[self.metric.removeprefix("eval/")]

    def resumed(self, progress: Progress) -> Progress:
        """Forget a best value that was measured otherwise, since it cannot be compared."""
        if not self.wanted or progress.best_of == self.measured_as:
            return progress
        return replace(
            progress,
            best_eval_loss=None,
            lowest_loss=None,
            evaluations_since_best=0,
            best_of=self.measured_as,
        )

    def on_run_start(self, state: RunState) -> RunState:
        if state.metrics and not self.may_come_later:
            self._require_logged(state.metrics)
        # A kill may have come between the last save and the export.
        return replace(state, early=self.out_of_patience(state.progress))

    def on_step_end(self, state: RunState) -> RunState:
        if not self.wanted or not any(name.startswith("eval/") for name in state.metrics):
            return state
        if not self.is_score:
            self._require_logged(state.metrics)
        progress = state.progress
        value, best = state.metrics.get(self.metric, math.nan), progress.best_eval_loss
        is_better = math.isfinite(value) and (best is None or self.sign * value > self.sign * best)
        idle = 0 if is_better else progress.evaluations_since_best + 1
        progress = replace(progress, best_eval_loss=value if is_better else best)
        if self.stops_early:
            loss = state.metrics.get("eval/total_loss", state.metrics.get("eval/loss", math.nan))
            progress, idle = self._settling(progress, idle, loss)
        progress = replace(progress, evaluations_since_best=idle)
        is_best = is_better or (self.later_on_tie and value == best)
        return replace(
            state, progress=progress, is_best=is_best, early=state.early or self.out_of_patience(progress)
        )

    def _settling(self, progress: Progress, idle: int, loss: float) -> tuple[Progress, int]:
        """Count only the evaluations which show that more would not help."""
        lowest = math.inf if progress.lowest_loss is None else progress.lowest_loss
        has_full_marks = self._has_full_marks(progress)
        if loss < lowest - _CLEAR_FALL:  # A score may stand still for long while the model learns.
            return replace(progress, lowest_loss=loss), idle if has_full_marks else 0
        # While the rate is high, a plateau says little: the decay usually ends it.
        is_telling = (
            has_full_marks or loss > _CLEAR_RISE * lowest or 2 * progress.step > progress.planned_steps
        )
        return progress, idle if is_telling else min(idle, progress.evaluations_since_best)

    def _has_full_marks(self, progress: Progress) -> bool:
        name = self.metric.removeprefix("eval/")
        return progress.best_eval_loss == 1 and (name in BUILT_IN or name.endswith("_accuracy"))

    def _require_logged(self, metrics: Mapping[str, float]) -> None:
        if self.wanted and self.metric not in metrics:
            raise _not_logged(self.metric, [name for name in metrics if name.startswith("eval/")])

    def is_finished(self, progress: Progress, total: int) -> bool:
        """Return whether the run has reached its end, as scheduled or by `training.stop_early`."""
        return progress.step >= total or self.is_settled(progress)

    def out_of_patience(self, progress: Progress) -> bool:
        return self.is_settled(progress) or progress.evaluations_since_best >= (self.patience or math.inf)

    def is_settled(self, progress: Progress) -> bool:
        """Return whether `training.stop_early` ends the run. A score short of full marks is given longer."""
        is_noisy = not ("loss" in self.metric or self._has_full_marks(progress))
        return self.stops_early and progress.evaluations_since_best >= _IDLE_EVALUATIONS + is_noisy


def _not_logged(metric: str, logged: list[str]) -> InputError:
    near = "".join(f" Did you mean {name}?" for name in difflib.get_close_matches(metric, logged, 1, 0.85))
    return InputError(
        f"checkpoint.best_metric={metric} is not among an evaluation's metrics, which are "
        f"{', '.join(logged)}.{near}\nName one of those, or add to eval.metrics a function that gives scores."
    )
