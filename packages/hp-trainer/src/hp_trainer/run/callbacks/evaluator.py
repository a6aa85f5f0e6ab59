"""Evaluation during a run: the algorithm's metrics, and scores on generated answers."""

from collections.abc import Iterator
from functools import cached_property, partial

from hp_profiler import section
from hp_sampling import Completion
from hp_trainer.callback import RunCallback, RunState
from hp_trainer.data.loader import DataLoader, Records
from hp_trainer.data.schedule import is_due
from hp_trainer.errors import ScoringFailed
from hp_trainer.evaluation.held_out import HeldOut
from hp_trainer.evaluation.sample_answers import write_sample_answers
from hp_trainer.run.prepare import RunSpec
from hp_trainer.trainer.sampling import Sampling
from hp_trainer.trainer.trainer import Trainer


class Evaluator(RunCallback):
    """It evaluates before training, when the config says so, and at the schedule's end."""

    def __init__(self, run: RunSpec, trainer: Trainer) -> None:
        self._run, self._trainer = run, trainer

    def on_run_start(self, state: RunState) -> RunState:
        return state if self._run.setup.start or state.stopping else self._evaluate(state)

    def on_step_end(self, state: RunState) -> RunState:
        step, training = state.step, self._run.config.training
        at_epoch = step.ends_epoch is not None and is_due(step.ends_epoch, training.eval_epochs)
        due = step.last or at_epoch or is_due(step.number, training.eval_steps)
        return self._evaluate(state) if due and not state.abnormal else state

    def on_run_end(self, state: RunState) -> RunState:
        run = self._run
        if run.held_out and run.setup.mesh.rank == 0 and state.progress.step and not state.error:
            run.held_out.summarize(run.folder, run.best_step or state.progress.step)
        return state

    def _evaluate(self, state: RunState) -> RunState:
        run, step = self._run, state.step.number
        with section("evaluation"), run.supervisor.stopper.evaluating():
            try:
                output = run.algorithm.evaluate(self._trainer, self._batches())
                scores = self._score(run.held_out, step) if run.held_out else {}
            except ScoringFailed as error:
                return state.ended_by(error, " without its evaluation")
            if count := run.config.monitor.eval_answers:
                run.supervisor.watchdog.beat(writing=True)
                write_sample_answers(self._sampling, run.data, count, step, run.folder, run.supervisor.ranks)
        metrics = output.named("eval", "loss", run.data.dataset.eval_corpus.names) if output else {}
        return state.logging(metrics | {f"eval/{name}": value for name, value in scores.items()})

    @cached_property
    def _sampling(self) -> Sampling:
        run, module = self._run, self._trainer.module
        on_host = not module.spec.sampling_room.fits
        return Sampling(module, run.data.preprocessor.tokenizer, run.supervisor.ranks, on_host=on_host)

    def _batches(self) -> Iterator[Records]:
        for records in DataLoader(self._run.data.dataset).evaluation(self._run.config.training):
            self._trainer.module.beat()
            yield records

    def _score(self, held_out: HeldOut, step: int) -> dict[str, float]:
        run, questions = self._run, held_out.questions.questions
        stops = self._run.data.prompt_format.stop_token_ids
        options = (
            run.config.generation.temperature or 0,
            run.config.generation.top_p,
            run.config.training.seed,
        )

        def generate(indices: list[int], limit: int) -> list[Completion]:
            prompts = [questions[index].prompt for index in indices]
            return [one for (one,) in self._sampling.sample(prompts, stops, 1, limit, *options)]

        return run.supervisor.score(
            partial(held_out.score, held_out.questions.answer(generate), run.folder, step)
        )
