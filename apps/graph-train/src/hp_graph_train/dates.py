"""The quickstart's data: sentences with a date. The same on every call."""

import json
import random
from collections.abc import Iterator
from datetime import date, timedelta

_OPENINGS = ("We met on", "The parcel left on", "Her lease ends on", "Book it for")
_FORMS = ("{0.day} {0:%B %Y}", "{0:%B} {0.day}, {0:%Y}")


def quickstart_files() -> Iterator[tuple[str, bytes]]:
    rng = random.Random(0)
    for name, count in {"train.jsonl": 96, "eval.jsonl": 8}.items():
        lines = []
        for day in (date(1990, 1, 1) + timedelta(rng.randrange(15_000)) for _ in range(count)):
            question = f"{rng.choice(_OPENINGS)} {rng.choice(_FORMS).format(day)}."
            lines.append(json.dumps({"question": question, "answer": day.isoformat()}) + "\n")
        yield name, "".join(lines).encode()
