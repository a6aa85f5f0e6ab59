"""An export's README.md: what the model was made from, how, and what it scored."""

import os
import re
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from huggingface_hub import ModelCard, ModelCardData

from hp_base import digest, printable
from hp_models.architecture.families import VISION
from hp_models.io.file_names import CARD

_SEAL = "\n<!-- hp replaces this card only while its text has the digest {} -->\n"


@dataclass(frozen=True)
class CardContent:
    """What a model card says. It is published, so none of it may quote the data.

    Attributes:
        base: A name on the Hub if there is a `revision`. Otherwise a folder, whose path is left out.
        from_scratch: Whether only the base's architecture was used.
        scores: Each metric at `step`, and `scores_before` at step 0.
        scored_on: A sentence on the records that were scored, in Markdown.
    """

    base: str
    revision: str | None = None
    from_scratch: bool = False
    method: str | None = None
    step: int | None = None
    settings: Mapping[str, object] = field(default_factory=dict)
    scores: Mapping[str, float] = field(default_factory=dict)
    scores_before: Mapping[str, float] = field(default_factory=dict)
    scored_on: str = ""

    def text(self, model_type: str, *, adapter: bool = False, scores: bool = False) -> str:
        """Return the card of a model of this family, or of its adapter."""
        has_parent = self.revision and not self.from_scratch
        task = "image-text-to-text" if model_type in VISION else "text-generation"
        metadata = ModelCardData(
            library_name="peft" if adapter else "transformers",
            pipeline_tag="text-classification" if scores else task,
            base_model=self.base if has_parent else None,
            tags=["hp", "lora"] if adapter else ["hp"],
        )
        facts = [f"- Base: {self._base()}"]
        if self.method:
            facts.append(f"- Method: {_code(self.method)}")
        if self.step is not None:
            facts.append(f"- Step: {self.step}")
        parts = [f"# {'A LoRA adapter' if adapter else 'A model'} exported by hp", "\n".join(facts)]
        if self.scores:
            parts += ["## Scores", self.scored_on, self._score_table()]
        elif self.method:
            parts += ["## Scores", "This step was not scored."]
        if self.settings:
            rows = ([_code(key), _code(value)] for key, value in self.settings.items())
            parts += ["## Settings", _table(["key", "value"], rows)]
        return _sealed(metadata, "\n" + "\n\n".join(parts) + "\n")

    def _base(self) -> str:
        folder = Path(self.base).expanduser().resolve()
        if self.revision:
            name = f"{_code(self.base)} at {_code(self.revision)}"
        elif folder == Path(os.environ.get("HOME", "/")).resolve():  # That folder has its user's name.
            name = "a local model"
        else:
            name = f"the local model {_code(folder.name)}"
        return f"random weights, in the architecture of {name}" if self.from_scratch else name

    def _score_table(self) -> str:
        columns = {"before training": self.scores_before, f"step {self.step}": self.scores}
        columns = {title: values for title, values in columns.items() if values}
        rows = (
            [_code(name), *(f"{values[name]:.4f}" if name in values else "" for values in columns.values())]
            for name in self.scores
        )
        return _table(["metric", *columns], rows)


def as_gguf_card(text: str, quantize: str | None) -> str:
    """Return an unedited card as that of the model's conversion to GGUF."""
    card = ModelCard(_without_seal(text))
    card.data["library_name"] = "gguf"
    how = f", with {_code(quantize)} weights" if quantize else ""
    section = f"\n## Format\n\nGGUF{how}. Any scores are from before the conversion.\n"
    return _sealed(card.data, card.text + section)


def unedited_card(folder: Path) -> str | None:
    """Return a folder's card if it is as `CardContent` wrote it."""
    with suppress(OSError, ValueError):
        text = (folder / CARD).read_text(encoding="utf-8")
        if text == _with_seal(_without_seal(text)):
            return text
    return None


def write_card(folder: Path, text: str) -> None:
    (folder / CARD).write_text(text, encoding="utf-8", newline="\n")


def _sealed(metadata: object, body: str) -> str:
    return _with_seal(f"---\n{metadata}\n---\n{body}")


def _with_seal(text: str) -> str:
    """Add the digest that tells hp's card from an edited one where there is no manifest, as on the Hub."""
    return text + _SEAL.format(digest(text))


def _without_seal(text: str) -> str:
    return text.rpartition(_SEAL.partition("{}")[0])[0]


def _code(value: object) -> str:
    """Return a code span, without the characters that could end it, its table's cell or its line."""
    return "`" + re.sub(r"[`|<>\s]", " ", printable(str(value))) + "`"


def _table(titles: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in (titles, ["---"] * len(titles), *rows))
