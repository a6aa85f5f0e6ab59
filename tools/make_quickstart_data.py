"""Write the quickstart's data: coffee orders filled into model-written sentences, and their tickets."""

import json
import random
from pathlib import Path

FOLDER = Path(__file__).parents[1] / "apps/text-sft/src/hp_text_sft/examples/quickstart"
TRAIN_NAMES = "Ada Ben Chen Dara Eli Fatima Gus Hana Ivan Jo Kofi Lena Maya Noor Omar Pia Ravi Sam Tom Yuki"
EVAL_NAMES = "Bruno Carla Emeka Greta Luis Nina"
COUNTS = {"one": 1, "two": 2, "three": 3, "four": 4}
SENTENCES = (
    "{order} for {name}, please.",
    "Hi, I'm {name}. I'd like {order}.",
    "Can I have {order}? The name is {name}.",
    "{name} wants {order}.",
    "Please make {order} and call out {name}.",
)


def record(rng: random.Random, names: str) -> dict[str, object]:
    name, count = rng.choice(names.split()), rng.choice(list(COUNTS))
    size = rng.choice(["small", "medium", "large"])
    drink = rng.choice(["latte", "mocha", "cappuccino", "americano", "flat white"])
    milk = rng.choice(["oat", "soy", "almond", None])
    order = f"{count} {size} {drink}{'s' if COUNTS[count] > 1 else ''}{f' with {milk} milk' if milk else ''}"
    said = rng.choice(SENTENCES).format(order=order, name=name)
    ticket = {"name": name, "count": COUNTS[count], "size": size, "drink": drink, "milk": milk}
    turns = {"user": said[0].upper() + said[1:], "assistant": json.dumps(ticket)}
    return {"messages": [{"role": role, "content": content} for role, content in turns.items()]}


if __name__ == "__main__":
    rng = random.Random(0)
    for file, names, records in (("train.jsonl", TRAIN_NAMES, 128), ("eval.jsonl", EVAL_NAMES, 16)):
        (FOLDER / file).write_text("".join(json.dumps(record(rng, names)) + "\n" for _ in range(records)))
