"""The system prompt and the template variables that a model was trained with, as a prelude to its template.

The prelude keeps to the Jinja that llama.cpp knows too. Its values are also Python's literals, so they are
read back without running it.
"""

import ast
import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from decimal import Decimal
from keyword import iskeyword
from pathlib import Path
from typing import Any

from transformers import PreTrainedTokenizerBase

_OPENING = "{#- hp: the model was trained with these defaults. A caller's own values win. -#}\n"
# It ends without a dash, which would trim the template's first spaces.
_CLOSING = "{#- hp: end of the defaults #}\n"
_SYSTEM = "hp_system_prompt"
_SETTING = re.compile(r"(?:\{%- if [\w ]+ -%\})?\{%- set (\w+) = (.*?) -%\}(?:\{%- endif -%\})?")
_ADD_SYSTEM = (
    "{%- if not messages or messages[0]['role'] not in ['system', 'developer'] -%}"
    "{%- set messages = [{'role': 'system', 'content': CONTENT}] + messages -%}{%- endif -%}\n"
)
_AS_PARTS = f"[{{'type': 'text', 'text': {_SYSTEM}}}]"
_ESCAPES = str.maketrans({"\\": "\\\\", '"': '\\"', "\n": "\\n", "\r": "\\r", "\t": "\\t"})
_PROBE = "hp7xsystemx3qz"
# JSON's strings are YAML's too, so this is one line of the card's metadata.
_STATED = re.compile(rb'---\r?\nsystem_prompt: (".*")\r?\n')


@dataclass(frozen=True)
class PromptDefaults:
    """What an exported chat template assumes where its caller gives no system message, or no variable."""

    system: str | None = None
    variables: Mapping[str, Any] = field(default_factory=dict)

    def __bool__(self) -> bool:
        return bool(self.system or self.variables)

    @classmethod
    def split(cls, template: str) -> tuple["PromptDefaults", str]:
        """Return the defaults that a template begins with, and the rest of it."""
        prelude, closed, rest = template.removeprefix(_OPENING).partition(_CLOSING)
        if not (closed and template.startswith(_OPENING)):
            return cls(), template
        values = {}
        for line in prelude.split("\n"):
            if setting := _SETTING.fullmatch(line):
                try:
                    values[setting[1]] = ast.literal_eval(setting[2].replace("\0", r"\x00"))
                except (ValueError, SyntaxError, TypeError, RecursionError):  # It was edited into code.
                    return cls(), template
        return cls(values.pop(_SYSTEM, None), values), rest

    @classmethod
    def take_from(cls, holder: Any) -> "PromptDefaults":
        """Remove the defaults from the chat templates of a tokenizer or a processor, and return them."""
        own = holder.chat_template
        named = own if isinstance(own, dict) else {"default": own} if own else {}
        parts = {name: cls.split(text) for name, text in named.items()}
        if parts:
            bare = {name: rest for name, (_, rest) in parts.items()}
            holder.chat_template = bare if isinstance(own, dict) else bare["default"]
        return parts["default"][0] if "default" in parts else cls()

    def over(self, others: "PromptDefaults") -> "PromptDefaults":
        """Return these defaults, with the `others` where these say nothing. A system prompt of "" is none."""
        system = others.system if self.system is None else self.system
        return PromptDefaults(system or None, {**others.variables, **self.variables})

    def put_into(self, template: str, tokenizer: PreTrainedTokenizerBase) -> str:
        """Return the template with these defaults in place of any that it has. `tokenizer` tries it out."""
        _, template = self.split(template)
        # No template can read a variable of another name.
        names = [n for n in self.variables if n.isascii() and n.isidentifier() and not iskeyword(n)]
        lines = [_default_for(name, self.variables[name], tokenizer) for name in names]
        if self.system:
            lines.append(f"{{%- set {_SYSTEM} = {_literal(self.system)} -%}}\n")
            lines.append(_ADD_SYSTEM.replace("CONTENT", self._system_content(template, tokenizer)))
        return "".join([_OPENING, *lines, _CLOSING, template]) if lines else template

    def _system_content(self, template: str, tokenizer: PreTrainedTokenizerBase) -> str:
        """Return the expression for the system message's content, which is text or a processor's parts."""

        def render(system: Any, user: Any) -> str:
            chat = [{"role": "system", "content": system}, {"role": "user", "content": user}]
            apply = tokenizer.apply_chat_template
            try:
                return str(apply(chat, chat_template=template, tokenize=False, **self.variables))
            except Exception:  # A template can raise anything.
                return ""

        system, user = ([{"type": "text", "text": text}] for text in (_PROBE, "Hi"))
        with_text, with_parts = render(_PROBE, user), render(system, user)
        if _PROBE not in with_parts or repr(system) in with_parts or with_parts == with_text:
            return _SYSTEM
        if _PROBE not in with_text + render(_PROBE, "Hi"):
            return _AS_PARTS
        return f"({_SYSTEM} if messages and messages[0]['content'] is string else {_AS_PARTS})"


def read_system_prompt(card: Path) -> str | None:
    """Return the system prompt that an earlier release's card states. Any other card states none."""
    try:
        stated = _STATED.match(card.read_bytes())
        return str(json.loads(stated[1])) if stated else None
    except (OSError, ValueError):
        return None


def _default_for(name: str, value: Any, tokenizer: PreTrainedTokenizerBase) -> str:
    setting = f"{{%- set {name} = {_literal(value)} -%}}"
    # transformers itself defines the special tokens, and `documents` as None.
    if name in tokenizer.SPECIAL_TOKENS_ATTRIBUTES:
        return setting + "\n"
    unset = "not documents" if name == "documents" else f"{name} is not defined"
    return f"{{%- if {unset} -%}}{setting}{{%- endif -%}}\n"


def _literal(value: Any) -> str:
    """Write a JSON value. llama.cpp has no escapes by number, and no exponents."""
    if isinstance(value, str):
        return f'"{value.translate(_ESCAPES)}"'
    if isinstance(value, Mapping):
        return "{ " + ", ".join(f"{_literal(key)}: {_literal(item)}" for key, item in value.items()) + " }"
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_literal, value))}]"
    if isinstance(value, float):
        digits = format(Decimal(repr(value)), "f")
        return digits if "." in digits else f"{digits}.0"
    return repr(value)
