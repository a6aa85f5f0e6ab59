"""The panel of small tasks on which the defaults are fitted and tried. The made-up ones are model-written."""

import csv
import json
import random
from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import date, timedelta
from pathlib import Path
from typing import Any

Rows = list[dict[str, Any]]

_NAMES = ["Ada", "Bram", "Chen", "Dara", "Emeka", "Farah", "Goran", "Hana", "Ivo", "Jia"]
_FAMILIES = ["Abara", "Berg", "Costa", "Dubois", "Eze", "Fischer", "Gill", "Haddad", "Ito", "Jansen"]
_CITIES = ["Porto", "Lyon", "Graz", "Turin", "Malmo", "Ghent", "Leeds", "Basel", "Split", "Bergen"]
_PLACES = ["pool", "sauna", "library", "gym", "bike shed", "laundry"]
# A question, the same in other words, and its answer.
_FACTS = [
    ("When does the {} open?", "From what time can I use the {}?", "The {0} opens at {1} in the morning."),
    ("Where is the {}?", "How do I find the {}?", "You will find it in the {2} wing, behind room {3}."),
    (
        "What does the {} cost?",
        "How much do I pay for the {}?",
        "A day costs {4} euros, which you pay at the desk.",
    ),
    ("Who runs the {}?", "Who is in charge of the {}?", "{5} {6} looks after it."),
    ("When is the {} closed?", "On which day can I not use the {}?", "It is closed every {7} for cleaning."),
]
_BOOKINGS = [
    "Hi, this is {name}. We are {guests} and would like {nights} nights in {city}{extra}.",
    "{nights} nights in {city} please, {guests} guests{extra}. Regards, {name}",
    "Could you book {city} for {name}? It's for {guests} people, staying {nights} nights{extra}.",
    "{other} sent me. I'm {name}, and {guests} of us need {nights} nights in {city}{extra}.",
    "We leave {home} and stay in {city} for {nights} nights{extra}. Party of {guests}, under {name}.",
]
_EXTRAS = {", with breakfast": True, ", breakfast included": True, ", no breakfast": False, "": False}
_NUMBERS = ["zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine"]
_DAYS = ["Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday", "Sunday"]


@dataclass(frozen=True)
class Task:
    """`metric` is a score of `eval`, `loss`, or `reward_accuracy`. `epochs` are the grid's."""

    metric: str
    epochs: tuple[int, ...]
    make: Callable[[Path], tuple[Rows, Rows]]  # the records to train on, and those to score
    keys: dict[str, Any] = field(default_factory=dict)


def _intents(data: Path) -> tuple[Rows, Rows]:
    def read(split: str) -> Rows:
        with (data / f"banking77_20_{split}.csv").open(newline="") as file:
            return [{"prompt": row["text"], "completion": row["category"]} for row in csv.DictReader(file)]

    return read("train"), read("test")


def _pairs(data: Path) -> tuple[Rows, Rows]:
    """The rejected answer is one of the three labels that share the most words with the right one."""
    draw, (train, test) = random.Random(0), _intents(data)
    labels = sorted({row["completion"] for row in train})

    def pair(row: dict[str, Any]) -> dict[str, Any]:
        words = set(row["completion"].split("_"))
        near = sorted(labels, key=lambda label: -len(words & set(label.split("_"))))
        others = [label for label in near if label != row["completion"]][:3]
        return {"prompt": row["prompt"], "chosen": row["completion"], "rejected": draw.choice(others)}

    return list(map(pair, draw.sample(train, 160))), list(map(pair, test))


def _faq(_: Path) -> tuple[Rows, Rows]:
    """It is scored on its own questions, and on the same in other words."""
    draw, train, test = random.Random(0), [], []
    for place in _PLACES:
        wing, hour = draw.choice(["north", "south", "east", "west"]), draw.randint(5, 11)
        values = place, hour, wing, draw.randint(10, 99), draw.randint(2, 30)
        values += draw.choice(_NAMES), draw.choice(_FAMILIES), draw.choice(_DAYS)
        for question, other, answer in _FACTS:
            train.append({"question": question.format(place), "answer": answer.format(*values)})
            test += [train[-1], train[-1] | {"question": other.format(place)}]
    return train, test


def _prose(data: Path) -> tuple[Rows, Rows]:
    rows = json.loads((data / "alpaca_en_demo.json").read_text())
    short = [row for row in rows if 60 <= len(row["output"]) <= 450 and len(row["input"]) <= 200]
    return short[:160], short[160:280]


def _bookings(_: Path) -> tuple[Rows, Rows]:
    draw = random.Random(0)

    def booking() -> dict[str, Any]:
        name, other = (f"{draw.choice(_NAMES)} {draw.choice(_FAMILIES)}" for _ in range(2))
        (city, home), extra = draw.sample(_CITIES, 2), draw.choice(list(_EXTRAS))
        counts = {"guests": draw.randint(2, 9), "nights": draw.randint(2, 9)}
        written = {key: draw.choice([count, _NUMBERS[count]]) for key, count in counts.items()}
        text = draw.choice(_BOOKINGS).format(
            name=name, other=other, city=city, home=home, extra=extra, **written
        )
        answer = {"surname": name.split()[1], "city": city, **counts, "breakfast": _EXTRAS[extra]}
        return {"prompt": text, "completion": json.dumps(answer)}

    return [booking() for _ in range(80)], [booking() for _ in range(100)]


def _calls(data: Path) -> tuple[Rows, Rows]:
    """Conversations up to their first call. It trains on 50 that offer one short tool."""
    rows = {}
    for row in json.loads((data / "glaive_toolcall_en_demo.json").read_text()):
        roles = [turn["from"] for turn in row["conversations"]]
        if "function_call" in roles:
            turns = row["conversations"][: roles.index("function_call") + 1]
            rows[repr(turns[:-1])] = row | {"conversations": turns}
    train = [row for row in rows.values() if len(row["conversations"]) <= 4 and len(row["tools"]) <= 700][:50]
    return train, [row for row in rows.values() if row not in train]


def _dates(_: Path) -> tuple[Rows, Rows]:
    draw = random.Random(0)

    def row() -> dict[str, Any]:
        day = date(1990, 1, 1) + timedelta(draw.randrange(15_000))
        shift, words = draw.choice(
            [(0, "on"), (1, "the day after"), (-1, "the day before"), (7, "a week after")]
        )
        written = day.strftime(draw.choice(["%B %d, %Y", "%d %b %Y", "%d.%m.%Y", "%m/%d/%Y"]))
        return {
            "prompt": f"Due {words} {written}",
            "completion": json.dumps({"due": str(day + timedelta(shift))}),
        }

    return [row() for _ in range(2000)], [row() for _ in range(200)]


def _replies(data: Path) -> tuple[Rows, Rows]:
    """Prose in a house style, which names the customer's matter."""
    draw = random.Random(0)

    def reply(row: dict[str, Any]) -> dict[str, Any]:
        matter, team = row["completion"].replace("_", " "), len(row["completion"]) % 4
        opening = draw.choice(["Thanks for writing.", "Sorry for the trouble!", "Good question."])
        promise = f"The {_CITIES[team]} desk will be in touch within {_NUMBERS[team + 2]} days."
        return row | {"completion": f"{opening} I have filed this under {matter}. {promise}"}

    train, test = (list(map(reply, rows)) for rows in _intents(data))
    # Most are statements, so that they are not taken for facts.
    return draw.sample([row for row in train if "?" not in row["prompt"]], 100), test


FITTED = {
    "labels": Task("accuracy", (3, 6), _intents),
    "faq": Task("exact_match", (10, 20, 30), _faq),
    "prose": Task("loss", (1, 2, 4), _prose),
    "preferences": Task("reward_accuracy", (1, 3, 6), _pairs),
    "tools": Task("tool_call_match", (4, 12), _calls, {"data.tool_format": "hermes"}),
}
APART = {
    "json": Task("json_match", (5, 10, 20), _bookings),
    "replies": Task("loss", (2, 6), _replies),
    "dates": Task("json_match", (1, 3), _dates),
}
