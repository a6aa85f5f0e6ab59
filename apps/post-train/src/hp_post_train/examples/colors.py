"""The vision example's data and reward: drawn shapes, whose color only the image tells."""

import io
import json
import random
from collections.abc import Iterator
from typing import Any

from hp_base import InputError

_QUESTION = "Tell me about the shape's color."
_TRAINED, _HELD_OUT = ("red", "green", "blue", "yellow"), ("purple", "orange", "pink", "red", "blue")
_SIDE = 256


def color_alone(completions: list[str], references: list[str], **_: Any) -> list[float]:
    """Score the share of the answer that is the right color. That leads the way to the color alone."""
    answers = (answer.strip(" .\n").lower() for answer in completions)
    return [
        len(color) / len(answer) if color in answer else 0.0
        for answer, color in zip(answers, references, strict=True)
    ]


def color_files() -> Iterator[tuple[str, bytes]]:
    rng = random.Random(0)
    for name, colors in (("train", _TRAINED * 4), ("eval", _HELD_OUT * 2)):
        lines = []
        for number, color in enumerate(colors):
            yield (image := f"{name}_{number}.png"), _picture(color, rng)
            lines.append(json.dumps({"image": image, "question": _QUESTION, "answer": color}) + "\n")
        yield f"{name}.jsonl", "".join(lines).encode()


def _picture(color: str, rng: random.Random) -> bytes:
    try:
        from PIL import Image, ImageDraw
    except ImportError:
        raise InputError("this example draws images.\nInstall hp-post-train[vision].") from None
    radius, image, file = rng.randint(60, 110), Image.new("RGB", (_SIDE, _SIDE), "white"), io.BytesIO()
    center = (rng.randint(radius, _SIDE - radius), rng.randint(radius, _SIDE - radius))
    ImageDraw.Draw(image).regular_polygon((center, radius), rng.choice([3, 4, 6, 64]), fill=color)
    image.save(file, "PNG")
    return file.getvalue()
