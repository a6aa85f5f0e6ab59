"""Evaluation during a run: the algorithm's metrics, and scores on generated answers."""

from collections.abc import Iterator, Sequence
from functools import cached_property, partial
from pathlib import Path

from hp_eval import read_lines, write_lines
from hp_monitor import read_metrics
from hp_profiler import section
from hp_sampling import Completion, Prompt, Request
from hp_trainer.callback import RunCallback, RunState
from hp_trainer.data.loader import DataLoader, Records
from hp_trainer.data.schedule import is_due
from hp_trainer.errors import ScoringFailed
from hp_trainer.evaluation.held_out import HeldOut
from hp_trainer.evaluation.sample_answers import write_sample_answers
from hp_trainer.folder.files import RunFolder
from hp_trainer.run.prepare import RunSpec
from hp_trainer.trainer.sampling import LocalSampling, Sampling
from hp_trainer.trainer.trainer import Trainer


class Evaluator(RunCallback):
    """It evaluates before training, when the config says so, and at the schedule's end."""

    def __init__(self, run: RunSpec, trainer: Trainer) -> None:
        self._run, self._trainer = run, trainer

    def on_run_start(self, state: RunState) -> RunState:
        if self._run.setup.start or state.stopping:
            return state
        copied = self._run.config.eval.base_dir and self._run.setup.mesh.on_first_rank(self._copy_base)
        return state.logging(copied) if copied else self._evaluate(state)

    def _copy_base(self) -> dict[str, float]:
        """Take the other run's answers and metrics at step 0, if it has them and they would be this one's."""
        own, other = self._run.folder, RunFolder(Path(str(self._run.config.eval.base_dir)))
        is_alike = all(other.noted(key) == own.noted(key) for key in ("evaluation", "before_training"))
        metrics = read_metrics(other.metrics).get(0, {}) if is_alike and other.metrics.is_file() else {}
        if metrics and self._run.held_out:
            if not (lines := read_lines(other.answers(0))):
                return {}
            write_lines(own.answers(0), lines, own.data_mode)
        return dict(metrics)

    def on_step_end(self, state: RunState) -> RunState:
        step, training = state.step, self._run.config.training
        at_epoch = step.ends_epoch is not None and is_due(step.ends_epoch, training.eval_epochs)
        due = (
            step.last
            or at_epoch
            or step.number in training.eval_at
            or is_due(step.number, training.eval_steps)
        )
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
                has_records = len(run.data.dataset.eval_records)
                output = run.algorithm.evaluate(self._trainer, self._batches()) if has_records else None
                scores = self._score(run.held_out, step) if run.held_out else {}
                if count := run.config.monitor.eval_answers:
                    run.supervisor.watchdog.beat(writing=True)
                    write_sample_answers(
                        self._sampling, run.data, count, step, run.folder, run.supervisor.ranks
                    )
            except ScoringFailed as error:
                return state.ended_by(error, " without its evaluation")
        metrics = output.named("eval", "loss", run.data.dataset.eval_corpus.names) if output else {}
        return state.logging(metrics | {f"eval/{name}": value for name, value in scores.items()})

    @cached_property
    def _sampling(self) -> Sampling:
        run, module = self._run, self._trainer.module
        on_host = not module.spec.sampling_room.fits
        return self._trainer.remote or LocalSampling(
            module, run.data.preprocessor.tokenizer, run.supervisor.ranks, on_host=on_host
        )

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

        def generate(indices: list[int], limit: int) -> Sequence[Completion]:
            if player := held_out.questions.player:
                like, asked = Request(Prompt(()), 1, limit, *options), [questions[at] for at in indices]
                return [one for (one,) in self._sampling.play(player, asked, stops, like)]
            prompts = [questions[index].prompt for index in indices]
            return [one for (one,) in self._sampling.sample(prompts, stops, 1, limit, *options)]

        completions, logprobs = held_out.questions.answer(generate), list[list[float]]()
        if labels := held_out.questions.labels:
            answers = [one.label_ids(labels) for one in questions]
            logprobs = self._sampling.score([one.prompt for one in questions], answers)
        return run.supervisor.score(partial(held_out.score, completions, logprobs, run.folder, step))
