"""The distillation example's data: short questions with their answers. The same on every call."""

import json
import random
from collections.abc import Iterator

_OPPOSITES = """
hot:cold big:small fast:slow early:late light:dark rich:poor hard:soft wet:dry young:old full:empty
loud:quiet strong:weak high:low thick:thin open:closed clean:dirty happy:sad near:far wide:narrow
deep:shallow cheap:expensive true:false safe:dangerous smooth:rough sweet:sour tall:short sharp:dull
tight:loose brave:cowardly polite:rude simple:complex public:private
"""
_PAST_TENSES = """
go:went eat:ate see:saw take:took give:gave run:ran write:wrote speak:spoke buy:bought think:thought
teach:taught catch:caught sing:sang drink:drank drive:drove fly:flew grow:grew know:knew leave:left
lose:lost make:made meet:met pay:paid sell:sold send:sent sit:sat sleep:slept stand:stood steal:stole
tell:told wear:wore win:won
"""
_SUMS, _EVERY_NTH_IS_HELD_OUT = 32, 6


def question_files() -> Iterator[tuple[str, bytes]]:
    rng = random.Random(0)
    records = [
        (f"What is the {relation} of {word}?", f"The {relation} of {word} is {answer}.")
        for relation, pairs in (("opposite", _OPPOSITES), ("past tense", _PAST_TENSES))
        for word, answer in (pair.split(":") for pair in pairs.split())
    ]
    terms = zip(rng.sample(range(10, 50), _SUMS), rng.sample(range(10, 50), _SUMS), strict=True)
    records += [(f"What is {a} + {b}?", f"{a} + {b} = {a + b}") for a, b in terms]
    for name, held_out in (("train.jsonl", False), ("eval.jsonl", True)):
        own = (record for at, record in enumerate(records) if (at % _EVERY_NTH_IS_HELD_OUT == 0) == held_out)
        yield name, "".join(json.dumps({"question": q, "answer": a}) + "\n" for q, a in own).encode()
