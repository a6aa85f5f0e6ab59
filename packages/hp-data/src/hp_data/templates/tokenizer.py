"""Gives a tokenizer another chat template, more tokens or another end token."""

from collections.abc import Sequence
from datetime import date
from pathlib import Path
from typing import Literal

import jinja2
from transformers import AddedToken, AutoTokenizer, PreTrainedTokenizerBase

from hp_data.errors import DataError, RecordError, as_data_error
from hp_data.templates.hermes import with_prelude
from hp_data.templates.rendering import Renderer


def adapt_tokenizer(
    tokenizer: PreTrainedTokenizerBase,
    *,
    chat_template: str | None = None,
    new_tokens: Sequence[str] = (),
    eos_token: str | None = None,
    tool_format: Literal["template", "hermes"] = "template",
) -> None:
    """Change `tokenizer` in place. `chat_template` is `chatml`, Jinja text, a file of it, or a model.

    `hermes` puts a prelude before the template, so the saved tokenizer renders what was trained on.
    """
    control = [] if eos_token is None else [eos_token]
    if chat_template is not None:
        tokenizer.chat_template, needed = _find_template(chat_template)
        control = needed + control
    vocabulary = tokenizer.get_vocab() if new_tokens else {}
    # Being in the vocabulary is not enough: only an added token is never merged with its neighbours.
    whole = tokenizer.get_added_vocab()
    added = [AddedToken(t, special=True, normalized=False) for t in control if t not in whole]
    added += [AddedToken(t, normalized=False) for t in new_tokens if t not in vocabulary and t not in control]
    if added:
        tokenizer.add_tokens(added)
    if eos_token is not None:
        tokenizer.eos_token = eos_token
    if tool_format == "hermes":
        render = Renderer.of(tokenizer, {}, date.today())
        own = tokenizer.chat_template
        template = own["default"] if isinstance(own, dict) else own
        tokenizer.chat_template = with_prelude(render, template)
    if chat_template is not None:
        _check(tokenizer, f"{chat_template:.40}..." if _is_jinja(chat_template) else chat_template)


def _is_jinja(name: str) -> bool:
    return "{%" in name or "{{" in name


def _find_template(name: str) -> tuple[str | dict[str, str], list[str]]:
    """Return the template, and the control tokens that it writes."""
    if _is_jinja(name):
        return name, []
    if name == "chatml":
        template = Path(__file__).with_name("chatml.jinja").read_text(encoding="utf-8")
        return template, ["<|im_start|>", "<|im_end|>"]
    path, fix = Path(name).expanduser(), "Give chatml, a Jinja file or a model."
    with as_data_error((OSError, ValueError), f"model.chat_template={name} cannot be read", fix):
        if path.is_file() or path.suffix in (".jinja", ".jinja2", ".j2"):
            return path.read_text(encoding="utf-8-sig"), []
        donor = AutoTokenizer.from_pretrained(str(path) if path.is_dir() else name, trust_remote_code=False)
    if not donor.chat_template:
        raise DataError(f"model.chat_template={name}: that model has no chat template.\nName one that has.")
    tokens = [token.content for token in donor.added_tokens_decoder.values() if token.special]
    return donor.chat_template, [token for token in tokens if token in str(donor.chat_template)]


def _check(tokenizer: PreTrainedTokenizerBase, name: str) -> None:
    try:
        Renderer.of(tokenizer, {}, date.today())([{"role": "user", "content": "Hi"}])
    except RecordError as error:
        if isinstance(cause := error.__context__, jinja2.TemplateSyntaxError):
            raise DataError(
                f"model.chat_template={name} is not valid Jinja: {cause.message}\nCorrect it."
            ) from None
