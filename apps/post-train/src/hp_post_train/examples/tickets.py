"""The DPO example's data: messages to a shop, with the right team and a wrong one. The same on every call."""

import json
import random
from collections.abc import Iterator

# The last three of each team are held out.
_MESSAGES = {
    "billing": [
        "I was charged twice for the {thing}.",
        "The invoice for my {thing} shows the wrong amount.",
        "When do I get my refund for the {thing}?",
        "My card was declined when I paid for the {thing}.",
        "Why is there an extra fee on the bill for my {thing}?",
        "Can I pay for the {thing} in instalments?",
        "The discount was not taken off the price of my {thing}.",
        "I need a receipt with the tax for my {thing}.",
        "You took too much money from my card for the {thing}.",
        "Please refund the second payment for the {thing}.",
        "The price on my invoice is higher than the {thing} cost.",
    ],
    "delivery": [
        "My {thing} has not arrived yet.",
        "Where is the parcel with my {thing}?",
        "The tracking page for my {thing} has not changed in days.",
        "Can you ship the {thing} to another address?",
        "The driver never came with my {thing}.",
        "The package with the {thing} got lost in the post.",
        "When will the {thing} be shipped?",
        "Could the courier bring the {thing} on Friday?",
        "The parcel with my {thing} is a week late.",
        "My {thing} was sent to my old address.",
        "How long until the package with the {thing} arrives?",
    ],
    "repairs": [
        "My {thing} will not turn on.",
        "The {thing} makes a loud rattling noise.",
        "A button on my {thing} is broken.",
        "The {thing} stopped working after a week.",
        "My {thing} gets very hot and then shuts off.",
        "There is a crack in the side of my {thing}.",
        "The battery in the {thing} no longer holds power.",
        "Can someone fix the loose switch on my {thing}?",
        "The {thing} is broken and smells of smoke.",
        "My {thing} keeps turning itself off.",
        "The motor in my {thing} does not work any more.",
    ],
}
_THINGS = ("kettle", "lamp", "radio", "blender", "printer", "fan", "drill", "toaster")
_HELD_OUT = 3


def ticket_files() -> Iterator[tuple[str, bytes]]:
    """Each team is as often the right one as the wrong one, so only the message tells them apart."""
    rng = random.Random(0)
    for name, part, rounds in (
        ("train.jsonl", slice(-_HELD_OUT), 4),
        ("eval.jsonl", slice(-_HELD_OUT, None), 2),
    ):
        pairs = [
            {"prompt": message.format(thing=thing), "chosen": team, "rejected": other}
            for team, messages in _MESSAGES.items()
            for message in messages[part]
            for other in _MESSAGES
            if other != team
            for thing in rng.sample(_THINGS, rounds)
        ]
        yield name, "".join(json.dumps(pair) + "\n" for pair in pairs).encode()
