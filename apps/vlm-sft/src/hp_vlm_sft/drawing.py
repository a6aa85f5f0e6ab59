"""The quickstart's data: coloured shapes, each with a JSON label. The same on every call."""

import io
import json
import random
from collections.abc import Iterator
from itertools import product

from PIL import Image, ImageDraw

_COLOURS = {"red": "#d62728", "green": "#2ca02c", "blue": "#1f4fd6", "yellow": "#f2cf1d"}
_CORNERS = {"circle": 64, "square": 4, "triangle": 3}
_HELD_OUT = ("blue", "triangle")  # a pair that training never sees
_SIDE = 256


def quickstart_files() -> Iterator[tuple[str, bytes]]:
    rng = random.Random(0)
    seen = [pair for pair in product(_COLOURS, _CORNERS) if pair != _HELD_OUT]
    for name, pairs in {"train": (seen * 3)[:32], "eval": rng.sample(seen, 4)}.items():
        lines = []
        for number, (colour, shape) in enumerate(pairs):
            yield (image := f"{name}_{number}.png"), _picture(colour, shape, rng)
            answer = json.dumps({"colour": colour, "shape": shape})
            turns = [
                {"role": "user", "content": "<image>What is this?"},
                {"role": "assistant", "content": answer},
            ]
            lines.append(json.dumps({"messages": turns, "image": image}) + "\n")
        yield f"{name}.jsonl", "".join(lines).encode()
    yield "held_out.png", _picture(*_HELD_OUT, rng)


def _picture(colour: str, shape: str, rng: random.Random) -> bytes:
    radius, image, file = rng.randint(50, 90), Image.new("RGB", (_SIDE, _SIDE), "white"), io.BytesIO()
    centre = (rng.randint(radius, _SIDE - radius), rng.randint(radius, _SIDE - radius))
    ImageDraw.Draw(image).regular_polygon((centre, radius), _CORNERS[shape], fill=_COLOURS[colour])
    image.save(file, "PNG")
    return file.getvalue()
