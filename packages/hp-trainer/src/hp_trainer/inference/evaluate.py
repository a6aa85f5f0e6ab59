"""`eval`: scores on generated answers, of a model, of a server, or of a run before and after."""

import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from hp_base import (
    InputError,
    counted,
    first_line,
    mode_for,
    note,
    printable,
    say,
)
from hp_data import Record
from hp_eval import (
    WIN_RATE,
    Endpoint,
    Episode,
    EvaluationSet,
    Judge,
    Line,
    Player,
    ProgressMeter,
    Question,
    as_line,
    for_report,
    image_files,
    note_missing_answers,
    outcome,
    print_labels,
    print_worst,
    questions_of,
    score_table,
    summarize,
    write_lines,
)
from hp_models import is_classifier
from hp_monitor import read_verdict, write_report
from hp_sampling import BUILT_IN, ChatClient, Completion, Labels, Prompt, Request, Scorer
from hp_trainer.app import App
from hp_trainer.checkpoint.state import read_versioned, write_versioned
from hp_trainer.config.schema import Config
from hp_trainer.evaluation.scorers import JUDGE, Scorers
from hp_trainer.folder.files import RunFolder
from hp_trainer.folder.ownership import is_foreign
from hp_trainer.inference.generator import Generator, classify, complete, open_target
from hp_trainer.inference.local_model import LocalModel
from hp_trainer.inference.ranking import evaluate_ranking
from hp_trainer.inference.selection import Selection, new_file, records_to_score
from hp_trainer.inference.target import Setting, Target
from hp_trainer.inference.trust import Given, lacking_player_keys, trusted_metrics, trusted_player
from hp_trainer.trainer.model.preprocessor import open_model
from hp_trainer.trainer.sampling import require_a_turn

OnCompletion = Callable[[int, Completion], object]
# It answers the questions at some indices within a token limit, and hands on each answer as it comes.
Answerer = Callable[[list[int], int, OnCompletion, ProgressMeter], object]


@dataclass(frozen=True)
class EvalOptions:
    """The arguments of `eval`, or of `hp_trainer.evaluate`."""

    name: str
    settings: Sequence[Setting]
    data: list[str] | None
    endpoint: str | None
    endpoint_model: str | None
    with_base: bool
    quiet: bool  # whether to print nothing on stdout
    functions: Mapping[str, Sequence[Any]] = field(default_factory=dict)  # by key, in place of the config's


def evaluate(app: App, options: EvalOptions) -> dict[str, Any]:
    """Generate and score the answers, write them to a new file, and print and return the scores."""
    target = open_target(options.name, options.settings, app.schema, options.data)
    config = target.config
    if not options.endpoint and is_classifier(open_model(target.as_exported.model).config):
        return evaluate_ranking(target, options.data, app, quiet=options.quiet)
    generator = Generator(target, app)
    scorer, player = scorer_and_player(target, app, generator, options.functions)
    if player and options.endpoint:
        raise InputError("episodes are played on the model's own tokens.\nLeave --endpoint out.")
    selection = records_to_score(target, options.data, generator.prompt_format.settings, app)
    questions = evaluation_set(target, selection, generator, scorer, player, served=bool(options.endpoint))
    server = options.endpoint and ChatClient(options.endpoint, options.endpoint_model, "HP_API_KEY")
    original = _original(target, generator) if options.with_base else None
    evaluation = Evaluation(questions, config, *new_file(target, selection))
    if server:
        lines = evaluation.of_server(server)
    else:
        lines = evaluation.of_model("the model", evaluation.file, generator.model, questions.labels)
    base, base_file = list[Line](), evaluation.file.with_suffix(".base.jsonl")
    if original:
        table = score_table(summarize(lines), _heading(selection, lines))
        print(printable(table), file=sys.stderr if options.quiet else sys.stdout, end="\n\n", flush=True)
        labels = questions.labels and Labels(questions.labels.names)  # The temperature is the export's.
        base = evaluation.of_model("the base model", base_file, original, labels)
    signs = questions.signs
    if base and add_win_rates(questions, {evaluation.file: lines, base_file: base}, evaluation.mode):
        signs |= {WIN_RATE: 1}
    found = outcome(lines, base, signs, selection.held_out, selection.trained_on)
    report = None
    if target.run and not (server or lacking_player_keys(target)):
        shown = for_report(target.run.exported_step(), lines, base, signs, questions.questions)
        mode = evaluation.mode & mode_for(image_files(questions.questions), target.run.path)
        report = _update_report(target.run, found | shown, mode)
    found["answers"] = str(evaluation.file)
    if not options.quiet:
        _tell(
            found, "Before and after training" if base else _heading(selection, lines), lines, signs, report
        )
    return found


def scorer_and_player(
    target: Target, app: App, generator: Generator, given: Given
) -> tuple[Scorer, Player | None]:
    scorers = Scorers(target.config, generator.device.torch)
    step = (target.run and target.run.exported_step()) or 0
    scorers.state.global_step, scorers.state.max_steps = step, max(step, 1)
    player = trusted_player(target, app, given, generator.prompt_format)
    return scorers([*trusted_metrics(target, given), *(player.rewards if player else ())]), player


def add_win_rates(questions: EvaluationSet, answers: Mapping[Path, list[Line]], mode: int) -> bool:
    """Let the judge, if there is one, compare several models' answers, and write their files again."""
    if not isinstance(judge := questions.scorer.functions.get(JUDGE), Judge):
        return False
    judge.add_win_rates(list(answers.values()))
    for file, lines in answers.items():
        write_lines(file, lines, mode)
    return True


def evaluation_set(
    target: Target,
    selection: Selection,
    generator: Generator,
    scorer: Scorer,
    player: Player | None,
    *,
    served: bool,
) -> EvaluationSet:
    def leaves_out(start: Record) -> bool:
        return bool(player or (selection.held_out and selection.was_trained(start)))

    questions = questions_of(selection.records, generator.prompt_format, scorer, leaves_out)
    if served:
        questions = [replace(question, served=True) for question in questions]
    elif target.config.data.too_long in ("cut", "shorten", "drop"):
        if count := sum(not generator.fits(question) for question in questions):
            note(f"the scores leave out {counted(count, 'prompt')} longer than the model's context")
        questions = list(filter(generator.fits, questions))
    else:
        for question in questions:
            generator.require_fit(question, question.place)
    if not questions:
        raise InputError("there is no record to score.\nGive some with --data.")
    run, is_own = target.run, not scorer.functions.keys() <= BUILT_IN.keys()
    turns, columns = (
        (run.noted("reward_turns"), run.noted("reward_columns") or []) if run and is_own else (None, [])
    )
    labels = None if served or player else generator.labels
    if labels and "data.labels" not in target.asked and not _are_labelled(questions, labels):
        note("most references are none of the run's labels, so the model answers freely")
        labels = None
    limit = target.config.generation.max_new_tokens if player else target.config.asked_token_limit
    found = EvaluationSet.of(questions, scorer, limit, turns, columns, labels, player)
    if found.kinds:
        names = ", ".join(found.scorer.functions)
        note(f"the references are {found.kinds}, so the metrics are {names}; eval.metrics sets others")
    if selection.held_out is False:
        note("training saw all these prompts, so the scores show recall. Give others with --data")
    elif selection.trained_on:
        note(f"the scores leave out {counted(selection.trained_on, 'record')} whose prompt training saw")
    return found


def _are_labelled(questions: Sequence[Question], labels: Labels) -> bool:
    references = [one.reference for one in questions if one.reference]
    return 2 * sum(bool(labels.named(one)) for one in references) >= len(references)


@dataclass(frozen=True)
class Evaluation:
    """The questions, which the model and its base answer in turn, and the file for the model's answers."""

    questions: EvaluationSet
    config: Config
    file: Path
    mode: int

    def of_server(self, client: ChatClient) -> list[Line]:
        asked, keys = self.questions.questions, self.config.generation
        server = Endpoint(client, temperature=keys.temperature or 0, top_p=keys.top_p)
        return self._take(
            "the server",
            self.file,
            self.questions,
            lambda indices, limit, keep, _: server.complete([asked[at] for at in indices], keep, limit),
        )

    def of_model(self, who: str, file: Path, model: LocalModel, labels: Labels | None) -> list[Line]:
        sampler = model.load()
        asked = [replace(question, served=False) for question in self.questions.questions]
        if not all(question.prompt.inputs for question in asked) and sampler.unbatched:
            note(f"{who} answers one record at a time, since {sampler.unbatched}")

        def answer(indices: list[int], limit: int, keep: OnCompletion, progress: ProgressMeter) -> None:
            if player := self.questions.player:
                keys, seed = self.config.generation, self.config.training.seed
                like = Request(Prompt(()), 1, limit, keys.temperature or 0, keys.top_p, seed)
                return player.play(
                    sampler, dict(enumerate(asked[at] for at in indices)), like, lambda: None, keep
                )
            prompts = [asked[at].prompt for at in indices]
            complete(sampler, prompts, self.config, limit, on_completion=keep, on_token=progress.add_token)

        def choose() -> list[dict[str, float]]:
            if not labels:
                return []
            with ProgressMeter(f"{who}, among the labels", len(asked)) as progress:
                return classify(sampler, asked, labels, progress)

        try:
            return self._take(who, file, replace(self.questions, questions=asked), answer, choose)
        finally:
            model.release()  # A notebook keeps a failure's frames, and would keep the weights with them.

    def _take(
        self,
        who: str,
        file: Path,
        questions: EvaluationSet,
        answer: Answerer,
        choose: Callable[[], list[dict[str, float]]] = list,
    ) -> list[Line]:
        done, limits = dict[int, Completion](), list[int]()

        def generate(indices: list[int], limit: int) -> list[Completion]:
            with ProgressMeter(f"{who}, with room to reason" if limits else who, len(indices)) as progress:

                def keep(index: int, completion: Completion) -> None:
                    done[indices[index]] = completion
                    progress.add_answer()

                limits.append(limit)
                answer(indices, limit, keep, progress)
            if episodes := [one for one in done.values() if isinstance(one, Episode)]:
                require_a_turn(episodes)
            return [done[index] for index in indices]

        try:
            completions, probabilities = questions.answer(generate), choose()
        except BaseException:
            if done:
                pairs = ((questions.questions[at], done[at]) for at in sorted(done))
                write_lines(file, [as_line(q, c, q.read(c)) for q, c in pairs], self.mode)
                note(f"{file} keeps the {counted(len(done), 'answer')} so far")
            else:
                file.unlink(missing_ok=True)
            raise
        lines = questions.score(completions, file, self.mode, probabilities)
        note_missing_answers(who, lines, limits[-1], chosen=not self.config.asked_token_limit)
        return lines


def _original(target: Target, generator: Generator) -> LocalModel | None:
    if not target.run:
        return None
    try:
        return generator.original()
    except InputError as error:
        note(f"the base model is not scored: {first_line(error)}")
        return None


def _heading(selection: Selection, lines: Sequence[Line]) -> str:
    which = {True: " to held-out prompts", False: " to prompts that training saw", None: ""}[
        selection.held_out
    ]
    return f"Scores on {counted(len(lines), 'answer')}{which}"


def _update_report(run: RunFolder, summary: dict[str, Any], mode: int) -> Path | None:
    """Make these the run's scores. Return its report, if that now shows them."""
    report = run.path / "report.html"
    try:
        if is_foreign(run.scores):
            raise FileExistsError(f"{run.scores} is not hp's")
        if (
            summary["held_out"] is False
            and run.scores.is_file()
            and read_versioned(run.scores).get("held_out")
        ):
            return None  # Recall must not take the place of the held-out scores.
        write_versioned(run.scores, summary, mode)
        write_report([run.path], report)
    except (OSError, ValueError) as error:
        note(f"report.html could not be written ({error})")
        return None
    return report


def _tell(
    found: Mapping[str, Any], heading: str, lines: list[Line], signs: Mapping[str, int], report: Path | None
) -> None:
    say(score_table(found["scores"], heading))
    if found["fixed"] is not None:
        say(f"Training fixed {counted(found['fixed'], 'answer')}, and broke {found['broken']:,}.")
    print_labels(found)
    print_worst(lines, signs)
    say(f"\nAll answers are in {found['answers']}" + (f", and the report is {report}." if report else "."))
    if report and (verdict := read_verdict(report.parent)):
        say(f"\n{verdict}")
