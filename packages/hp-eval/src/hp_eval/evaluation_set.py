"""The questions that a model answers to be scored, and the functions that score each."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from copy import copy
from dataclasses import dataclass, replace
from itertools import compress
from pathlib import Path

from hp_base import InputError
from hp_data import Record
from hp_eval.answers import Line, as_line, signs_of, write_lines
from hp_eval.episodes import Player
from hp_eval.graders import RewardModel
from hp_eval.prompt_format import PromptFormat
from hp_eval.questions import (
    EPISODE_ARGUMENTS,
    TOOL_METRICS,
    Question,
    check_scorer,
    column_names,
    columns_of,
    has_turns,
)
from hp_eval.token_limit import FOR_REASONING, token_limit
from hp_sampling import (
    BUILT_IN,
    Completion,
    Labels,
    Reply,
    Scorer,
    ScoringError,
    accuracy,
    can_score,
    metrics_by_record,
)

# It answers the questions at some indices, with at most so many tokens each.
Generate = Callable[[list[int], int], Sequence[Completion]]
Mask = tuple[bool, ...]  # which questions a function scores
FREE_ACCURACY = "free_accuracy"  # of what a classifier writes where it is not held to its labels


def questions_of(
    records: Iterable[Record],
    prompt_format: PromptFormat,
    scorer: Scorer,
    leaves_out: Callable[[Record], bool],
) -> list[Question]:
    """Return a question for each record's last answer, and for its earlier calls if calls are scored.

    `leaves_out` is asked of each conversation that is cut at a call. An answer that is labelled bad is no
    reference, and gives no question.
    """
    with_calls = not scorer.functions or not TOOL_METRICS.isdisjoint(scorer.functions)
    questions, seen = [], set[str]()
    for record in (record for record in records if record.label is not False):
        for start in _up_to_each_call(record) if with_calls else ():
            if (key := repr((start.messages, start.tools))) not in seen and not leaves_out(start):
                seen.add(key)
                questions.append(Question.of(start, prompt_format, turn=len(start.messages)))
        questions.append(Question.of(record, prompt_format))
    return questions


def _up_to_each_call(record: Record) -> Iterator[Record]:
    for count, turn in enumerate(record.prompt, 1):
        if turn.tool_calls and turn.weight > 0 and count > 1:
            yield replace(record, messages=record.messages[:count], prefill="", rejected=None)


@dataclass(frozen=True)
class EvaluationSet:
    """Questions with their scoring. `kinds` describes the references, if hp chose the functions by them."""

    questions: Sequence[Question]
    scorer: Scorer
    kinds: str
    max_new_tokens: int
    reasoning_limit: int  # for an answer that is cut off after it began to reason
    _parts: Mapping[Mask, Scorer]
    _turns: bool
    _columns: list[str]
    labels: Labels | None = None  # what the answers are chosen among
    player: Player | None = None  # if the answers are episodes

    @classmethod
    def of(
        cls,
        questions: Sequence[Question],
        scorer: Scorer,
        max_new_tokens: int | None = None,
        turns: bool | None = None,
        columns: Sequence[str] = (),
        labels: Labels | None = None,
        player: Player | None = None,
    ) -> "EvaluationSet":
        """Choose the functions if `scorer` has none, and refuse those that cannot score these questions.

        Without `max_new_tokens`, the limit follows from the references.
        Rewards keep the form that training gives them: its `turns` or strings, and its `columns`.
        """
        if any(isinstance(one, RewardModel) and one.has_tower for one in scorer.functions.values()):
            questions = [replace(question, needs_images=True) for question in questions]
        if labels and not scorer.functions:
            scorer = Scorer(["accuracy", "exact_match"], scorer.timeout_seconds)
        kinds, masks = _choose(questions) if not scorer.functions else ("", _masks(scorer, questions))
        scorer = scorer if scorer.functions else Scorer(list(masks), scorer.timeout_seconds)
        check_scorer(scorer, questions, [*columns, *(EPISODE_ARGUMENTS if player else ())])
        scorer.relay = player.relay if player else None
        parts = {mask: copy(scorer) for mask in masks.values()}
        for mask, part in parts.items():
            part.functions = {name: f for name, f in scorer.functions.items() if masks[name] == mask}
        bounded = (f is BUILT_IN.get(name) and name != "number_match" for name, f in scorer.functions.items())
        limit = token_limit(questions, max_new_tokens, open_ended=not all(bounded))
        longer = limit if max_new_tokens or player else limit + FOR_REASONING
        names = list(dict.fromkeys([*columns, *column_names(questions)]))
        turns = has_turns(questions) if turns is None else turns
        return cls(questions, scorer, kinds, limit, longer, parts, turns, names, labels, player)

    @property
    def signs(self) -> dict[str, int]:
        """1 for each score of a line where higher is better, and -1 where its function says otherwise."""
        return signs_of(self.scorer) | ({FREE_ACCURACY: 1} if self.labels else {})

    def answer(self, generate: Generate) -> list[Completion]:
        """Return each question's completion. One that is cut off while it reasons gets a longer limit."""

        def reasons(question: Question, completion: Completion) -> bool:
            reply = question.read(completion)
            # A server that hides the reasoning returns nothing.
            return bool(
                reply.unfinished or reply.reasoning or "<think>" in reply.content or not completion.text
            )

        found = list(generate(list(range(len(self.questions))), self.max_new_tokens))
        cut = (at for at, completion in enumerate(found) if completion.finish_reason == "length")
        again = [at for at in cut if reasons(self.questions[at], found[at])]
        if again and self.reasoning_limit > self.max_new_tokens:
            for at, completion in zip(again, generate(again, self.reasoning_limit), strict=True):
                found[at] = completion
        return found

    def score(
        self,
        completions: Sequence[Completion],
        file: Path,
        mode: int,
        probabilities: Sequence[Mapping[str, float]] = (),
    ) -> list[Line]:
        """Score the answers into `file`. They are written first, so that a failure loses none.

        With each question's `probabilities`, the answer is the first label there, and not the completion.
        """
        replies = free = [(one, q.read(one)) for q, one in zip(self.questions, completions, strict=True)]
        if probabilities:
            chosen = zip(completions, (next(iter(shares)) for shares in probabilities), strict=True)
            replies = [
                (Completion(text, [], [], "stop", one.prompt_ids), Reply(text)) for one, text in chosen
            ]
        lines = [as_line(question, *reply) for question, reply in zip(self.questions, replies, strict=True)]
        for line, shares, (_, reply) in zip(lines, probabilities, free, strict=False):
            line |= {"probabilities": shares, "free_answer": reply.text}
        write_lines(file, lines, mode)
        for line in lines:
            line["scores"] = dict.fromkeys(self.scorer.functions)
        for mask, scorer in self._parts.items():
            questions, some = list(compress(self.questions, mask)), list(compress(replies, mask))
            try:
                scores = scorer(
                    columns_of(questions, some, self._turns, self._columns), [q.place for q in questions]
                )
            except ScoringError as error:
                raise InputError(f"{error}\nThe answers are kept in {file}.") from error
            for index, line in enumerate(compress(lines, mask)):
                line["scores"] |= {name: values[index] for name, values in scores.items()}
        for line in lines if probabilities else ():
            (line["scores"][FREE_ACCURACY],) = accuracy([line["free_answer"]], [line["reference"]])
        for line, (_, reply) in zip(lines, replies, strict=True) if self.kinds else ():
            # Text where text is due earns nothing here, but a call where none is due is a wrong call.
            if (reply.calls or reply.broken_call) and line["scores"].get("tool_call_match", 0) is None:
                line["scores"] |= {"tool_call_match": 0.0, "tool_name_match": 0.0}
        write_lines(file, lines, mode)
        return lines


def _choose(questions: Sequence[Question]) -> tuple[str, dict[str, Mask]]:
    """Return the references' kinds in words, and the questions that each suitable built-in scores."""
    if not any((question.reference or "").strip() for question in questions):
        raise InputError(
            f"{questions[0].place} and the other records end without an answer to compare with.\n"
            "Add their answers, or set eval.metrics to functions that need none."
        )
    unreadable = tuple(question.has_unreadable_calls for question in questions)
    others = [None if one.has_unreadable_calls else one.reference for one in questions]
    kinds, applies = metrics_by_record(others)
    masks = {name: tuple(mask) for name, mask in applies.items() if any(mask)}
    if not any(unreadable):
        return kinds, masks
    also = masks.pop("exact_match", unreadable)
    own = "tool calls in a form of the template's own"
    return f"{own} and {kinds}" if masks else own, {"exact_match": tuple(map(max, unreadable, also))} | masks


def _masks(scorer: Scorer, questions: Sequence[Question]) -> dict[str, Mask]:
    """Return the questions that each of the user's choices scores. Only scores of calls see earlier turns."""
    for name, function in scorer.functions.items():
        if function is BUILT_IN.get(name) and not any(can_score(name, one.reference) for one in questions):
            raise InputError(
                f"{name} can score none of the evaluation records, such as {questions[0].place}, whose "
                f"answer is {(questions[0].reference or '')[:60]!r}.\nName a function that suits the answers."
            )
    return {
        name: tuple(name in TOOL_METRICS or not one.turn for one in questions) for name in scorer.functions
    }
