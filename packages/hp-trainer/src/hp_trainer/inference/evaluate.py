"""`eval`: scores on generated answers, of a model, of a server, or of a run before and after."""

import gc
import itertools
import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from tqdm import tqdm

from hp_mesh import Device, cache_root, choose_device
from hp_models import ModelError
from hp_monitor import write_report
from hp_sampling import BUILT_IN, Completion, Sampler, Scorer
from hp_trainer.app import App
from hp_trainer.config.reading import parse_override
from hp_trainer.config.schema import Config
from hp_trainer.errors import InputError, TrainingError, as_input_errors, first_line
from hp_trainer.evaluation import answers
from hp_trainer.evaluation.answers import Line
from hp_trainer.evaluation.console import note_cut_answers, print_scores, print_worst
from hp_trainer.evaluation.questions import Question, as_questions, check_scorer, choose_metrics
from hp_trainer.inference.endpoint import Endpoint
from hp_trainer.inference.generator import Generator, complete
from hp_trainer.inference.held_out import records_to_score
from hp_trainer.inference.run_model import RunModel
from hp_trainer.inference.target import Target
from hp_trainer.run.folder.files import RunFolder
from hp_trainer.run.folder.ownership import is_foreign
from hp_trainer.runtime.console import counted, note, say

OnCompletion = Callable[[int, Completion], object]


@dataclass(frozen=True)
class Request:
    """The arguments of `eval`."""

    name: str
    settings: list[str]
    data: str | None
    endpoint: str | None
    endpoint_model: str | None
    with_base: bool
    as_json: bool


def evaluate(app: App, request: Request) -> None:
    """Generate and score the answers, write them to a new file, and print the scores."""
    with as_input_errors():
        target = Target.open(request.name, request.settings, app.schema)
        config, names = target.config, _trusted_metrics(target.config, request.settings)
        # A run may have been trained on a device that this machine lacks.
        asked = any(setting.startswith("training.device=") for setting in request.settings)
        scorer, device = Scorer(names), choose_device(config.training.device if asked else "auto")
        generator = Generator(target.model, config, device, app.media)
        records = records_to_score(target, request.data, generator.prompter.settings, app)
        if not (questions := as_questions(records, generator.prompter)):
            raise InputError("there is no record to score.\nGive some with --data.")
        if not names:
            kind, names = choose_metrics(questions)
            note(
                f"the references are {kind}, so the metrics are {', '.join(names)}; eval.metrics sets others"
            )
            scorer = Scorer(names)
        check_scorer(scorer, questions)
        server = request.endpoint and Endpoint(
            request.endpoint, request.endpoint_model, config, generator.preprocessor
        )
        original = _original(target, generator, device) if request.with_base else None
        exam = _Exam(questions, scorer, config, _new_file(target))
        if server:
            lines = exam.take("the server", exam.file, partial(server.complete, questions))
        elif original and original.lean_checkpoint:
            with original.sampler(original.lean_checkpoint) as sampler:
                lines = exam.take_with("the model", exam.file, sampler)
        else:
            lines = exam.take_with("the model", exam.file, generator.sampler)
        base: list[Line] = []
        if original:
            generator = sampler = None  # type: ignore[assignment]
            gc.collect()  # One model is on the device at a time.
            with original.sampler() as sampler:
                base = exam.take_with("the base model", exam.file.with_suffix(".base.jsonl"), sampler)
    _tell(request, target.run, exam, lines, base)


@dataclass(frozen=True)
class _Exam:
    """The questions and their scoring, which the model and its base take in turn."""

    questions: Sequence[Question]
    scorer: Scorer
    config: Config
    file: Path

    def take_with(self, who: str, file: Path, sampler: Sampler) -> list[Line]:
        prompts = [question.prompt for question in self.questions]
        if not all(prompt.inputs for prompt in prompts) and sampler.unbatched:
            note(f"{who} answers one record at a time, since {sampler.unbatched}")
        return self.take(who, file, lambda then: complete(sampler, prompts, self.config, on_completion=then))

    def take(self, who: str, file: Path, generate: Callable[[OnCompletion], object]) -> list[Line]:
        done: dict[int, Completion] = {}
        with tqdm(desc=who, total=len(self.questions), unit=" answers", leave=False, disable=None) as bar:

            def keep(index: int, completion: Completion) -> None:
                done[index] = completion
                bar.update()

            try:
                generate(keep)
            except BaseException:
                if done:
                    answers.write_lines(
                        file, [answers.as_line(self.questions[i], done[i]) for i in sorted(done)]
                    )
                    note(f"{file} keeps the {counted(len(done), 'answer')} so far")
                else:
                    file.unlink(missing_ok=True)
                raise
        return answers.score_into(file, self.scorer, self.questions, [done[i] for i in sorted(done)])


def _trusted_metrics(config: Config, settings: Sequence[str]) -> list[str]:
    """The run may be somebody else's, so only the command line can let a scoring function's code run."""
    key, names = "eval.metrics", config.eval.metrics
    if not names and (rewards := config.needs.rewards):
        key, names = rewards.key, [name for name in rewards.functions if not name.startswith("<")]
    own = [name for name in names if name not in BUILT_IN]
    # Setting a section as a whole leaves its other keys as they were saved.
    if not own or any(setting.startswith(f"{key}=") or _sets(setting, key) for setting in settings):
        return names
    note(f"a saved config's code is not run unasked; to run it, add 'eval.metrics={json.dumps(names)}'")
    return [name for name in names if name in BUILT_IN]


def _sets(setting: str, key: str) -> bool:
    name, value = parse_override(setting)
    return isinstance(value, dict) and any(f"{name}.{inner}" == key for inner in value)


def _original(target: Target, generator: Generator, device: Device) -> RunModel | None:
    try:
        return RunModel(target.run, target.config, generator.preprocessor, device) if target.run else None
    except (InputError, ModelError) as error:
        note(f"the base model is not scored: {first_line(error)}")
        return None


def _new_file(target: Target) -> Path:
    """Reserve a name for the answers: in the run's folder if that can be written, or else in hp's cache."""
    failure = None
    for folder in [*([target.run.scores.parent] if target.run else []), cache_root() / "answers"]:
        try:
            folder.mkdir(parents=True, exist_ok=True)
            for file in (folder / f"answers_{number}.jsonl" for number in itertools.count(1)):
                if not any(folder.glob(f"{file.stem}.*")):
                    file.touch(exist_ok=False)
                    return file.absolute()
        except OSError as error:
            failure = f"{folder} cannot be written ({error.strerror}).\nSet HP_CACHE to a folder with room."
    raise TrainingError(failure)


def _tell(request: Request, run: RunFolder | None, exam: _Exam, lines: list[Line], base: list[Line]) -> None:
    signs, summary = answers.signs_of(exam.scorer), answers.summarize(lines, base)
    note_cut_answers(lines, exam.config.generation.max_new_tokens)
    report = run.path / "report.html" if run and not request.endpoint else None
    if run and report:
        try:
            if is_foreign(run.scores):
                raise FileExistsError(f"{run.scores} is not hp's")
            answers.write_summary(run.scores, run.exported_step(), lines, base, signs)
            write_report([run.path], report)
        except (OSError, ValueError) as error:
            note(f"report.html could not be written ({error})")
            report = None
    if request.as_json:
        print(json.dumps({"records": len(lines), "scores": summary, "answers": str(exam.file)}))
        return
    print_scores(summary, f"Scores on {counted(len(lines), 'answer')}")
    print_worst(lines, signs)
    say(f"\nAll answers are in {exam.file}" + (f", and the report is {report}." if report else "."))
