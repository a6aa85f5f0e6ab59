"""One answer for each record, in order, for `hp_trainer.predict` and `chat --data`."""

from collections import abc
from collections.abc import Sequence

from hp_base import InputError, note
from hp_data import DataConfig, DataError, Record, read_records
from hp_eval import ProgressMeter, Question, token_limit
from hp_sampling import Completion
from hp_trainer.app import App
from hp_trainer.config.schema import Config
from hp_trainer.events import Prediction
from hp_trainer.inference.generator import Generator, classify, complete, open_target
from hp_trainer.inference.target import Setting

# These stand in for a run's own keys, with which it may have sampled, or passed over bad records.
_DEFAULTS = (("generation.temperature", None), ("data.on_error", "error"))


def predict(app: App, name: str, data: list[str], settings: Sequence[Setting]) -> list[Prediction]:
    """Answer every record. One that cannot be answered is refused before the weights load."""
    target = open_target(name, [*_DEFAULTS, *settings], app.schema, data)
    if target.config.data.on_error == "skip":
        raise InputError(
            "data.on_error=skip would shift the answers against their records.\n"
            "Leave it out, and remove the bad records."
        )
    generator = Generator(target, app)
    records = _every_record(data, generator.prompt_format.settings)
    questions = [question_for(generator, record, str(record.origin)) for record in records]
    model = generator.model
    try:
        return list(predictions(generator, questions, target.config, "generation.max_new_tokens"))
    finally:
        model.release()


def _every_record(addresses: Sequence[str], settings: DataConfig) -> list[Record]:
    """Return the records, and refuse a blank one, such as a table's missing value."""
    try:
        records = read_prompts(addresses, settings)
    except DataError as error:
        lines = (line for line in str(error).splitlines() if "data.on_error=skip" not in line)
        raise InputError("\n".join(lines)) from None  # Skipping is no way out here.
    for record in records:
        if not any(
            turn.media or (turn.content.strip() and turn.content != settings.system) for turn in record.prompt
        ):
            raise InputError(f"{record.origin}: the prompt is empty.\nWrite one in, or leave the record out.")
    return records


def read_prompts(addresses: Sequence[str], settings: DataConfig) -> list[Record]:
    """Return the sources' records, and refuse one that asks nothing."""
    records = [record for address in addresses for record in read_records(address, settings, to_learn=False)]
    for record in records:
        if not record.prompt:
            raise InputError(
                f"{record.origin}: the record has no turn to answer.\n"
                "Give conversations. If a column holds questions, name it in data.columns.user."
            )
    return records


def question_for(generator: Generator, record: Record, place: str) -> Question:
    """Return a record's question, or raise an InputError that begins with `place`."""
    reference, prompt_format = record.answer.content if record.answer else None, generator.prompt_format
    question = Question(record, prompt_format.encode(record, place), reference, prompt_format)
    generator.require_fit(question, place)
    return question


def predictions(
    generator: Generator, questions: Sequence[Question], config: Config, limit_option: str
) -> abc.Generator[Prediction, None, None]:
    """Yield each question's answer. `limit_option` is how the user raises the token limit."""
    limit, sampler = token_limit(questions, config.asked_token_limit, open_ended=True), generator.sampler
    cut, labels = 0, generator.labels
    try:
        with ProgressMeter("the model", len(questions)) as progress:
            callbacks = {"on_token": progress.add_token, "on_completion": progress.add_answer}
            # A kill loses at most so many answers.
            for start in range(0, len(questions), size := 4 * config.generation.batch_size):
                some = questions[start : start + size]
                if labels:
                    yield from map(_label, classify(sampler, some, labels, progress))
                    continue
                found = complete(sampler, [one.prompt for one in some], config, limit, **callbacks)
                cut += sum(completion.finish_reason == "length" for completion in found)
                yield from map(_prediction, some, found)
    finally:
        if cut:
            note(f"{cut} of {len(questions)} answers were cut off at {limit} tokens; raise {limit_option}")


def _label(probabilities: dict[str, float]) -> Prediction:
    label, confidence = next(iter(probabilities.items()))
    return Prediction(answer=label, finish_reason="stop", confidence=confidence, probabilities=probabilities)


def _prediction(question: Question, completion: Completion) -> Prediction:
    reply = question.read(completion)
    found = Prediction(answer=reply.text, finish_reason=completion.finish_reason)
    if reply.reasoning:
        found["reasoning"] = reply.reasoning
    return found
