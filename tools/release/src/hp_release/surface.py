"""Describes the public interface as entries, each a path and the facts that a user may rely on.

A path is words, as in `hp_mesh Layout fit tp`, `hp-text-sft train --nproc` or `config optimizer lr`.
"""

import argparse
import contextlib
import dis
import inspect
import io
import itertools
import json
import re
import sys
import types
import typing
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any
from unittest import mock

Entries = Iterator[tuple[str, list[str]]]
ExportedNames = Mapping[type, list[str]]

# This is the one fact that binds the user and not hp, so it is the one that may go.
REQUIRED = "required"
# These classes appear in released signatures but were never exported, so a new name needs no alias.
_FORMER_NAMES = {
    "AttentionRanges": ["Documents"],
    "HeadTargets": ["Rows"],
    "LocalMedia": ["Placed"],
    "ParameterPlacement": ["Place"],
    "RoutedTokens": ["Routed"],
    "ShardSpec": ["Share"],
}
_SPECIAL = {"__call__", "__contains__", "__enter__", "__getitem__", "__iter__", "__len__"}


def exported_names(modules: Iterable[types.ModuleType]) -> ExportedNames:
    """Return every name of each class that the modules export. A renamed class has several."""
    names: dict[type, list[str]] = {}
    for module in modules:
        for name in module.__all__:
            if inspect.isclass(value := getattr(module, name)):
                names[value] = sorted({*names.get(value, ()), value.__name__, name})
    return names


def of_module(module: types.ModuleType, names: ExportedNames) -> Entries:
    """Yield the entries of a module's `__all__`. A fact about a class is given under each of its `names`."""
    yield module.__name__, []
    for name in module.__all__:
        path, value = f"{module.__name__} {name}", getattr(module, name)
        if inspect.isclass(value):
            yield from _class(path, value, names)
        elif inspect.isfunction(inspect.unwrap(value)):
            yield from _function(path, inspect.signature(value), names)
        else:
            yield path, []


def _class(path: str, kind: type, names: ExportedNames) -> Entries:
    bases = [name for base in kind.__mro__[1:] if _is_promised(base) for name in _spellings(base, names)]
    yield path, ["class", *(f"is {name}" for name in bases)]
    members: dict[str, Any] = {}
    for base in reversed([base for base in kind.__mro__ if _is_ours(base, kind)]):
        members |= dict.fromkeys([*inspect.get_annotations(base), *_assigned_in_init(base)]) | dict(
            vars(base)
        )
    is_protocol = typing.Protocol in kind.__bases__
    if not is_protocol and members.keys() & {"__init__", "__new__"}:
        yield from _function(f"{path} ()", inspect.signature(kind).replace(return_annotation=kind), names)
    # pydantic copies some of its own members into each model, and may change them.
    of_pydantic = {name for base in kind.__mro__ if base.__module__ == "pydantic.main" for name in vars(base)}
    for name, member in members.items():
        if (name.startswith("_") and name not in _SPECIAL) or name in of_pydantic:
            continue
        # Users implement protocols, so a new member is one that they lack.
        demanded = [REQUIRED] if is_protocol else []
        if isinstance(member, classmethod | staticmethod):
            signature = inspect.signature(getattr(kind, name))
            yield from _function(f"{path} {name}", signature, names, "of the class")
        elif inspect.isfunction(member):
            signature = inspect.signature(types.MethodType(member, kind))
            yield from _function(f"{path} {name}", signature, names, *demanded)
        else:
            yield f"{path} {name}", ["attribute", *demanded]


def _is_ours(base: type, kind: type) -> bool:
    return base.__module__ == kind.__module__ or base.__module__.startswith("hp_")


def _is_promised(base: type) -> bool:
    return base.__module__ not in ("abc", "typing") and base is not object and base.__name__[0] != "_"


def _assigned_in_init(kind: type) -> list[str]:
    if not inspect.isfunction(init := vars(kind).get("__init__")):
        return []
    return [
        step.argval
        for before, step in itertools.pairwise(dis.get_instructions(inspect.unwrap(init)))
        # From Python 3.13 one instruction may load two names.
        if step.opname == "STORE_ATTR" and str(before.argval).rstrip("')").endswith("self")
    ]


def _function(path: str, signature: inspect.Signature, names: ExportedNames, *facts: str) -> Entries:
    returned = signature.return_annotation
    returns = [] if returned is signature.empty else _spellings(returned, names)
    yield path, ["callable", *facts, *(f"returns {spelling}" for spelling in returns)]
    for place, parameter in enumerate(signature.parameters.values()):
        name, said = parameter.name, []
        if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            name = "*" if parameter.kind is parameter.VAR_POSITIONAL else "**"
        else:
            said.append(REQUIRED if parameter.default is parameter.empty else _default(parameter.default))
            if parameter.kind is not parameter.POSITIONAL_ONLY:
                said.append("by name")
        if parameter.kind < parameter.KEYWORD_ONLY:
            said.append(f"at {place}")
        if parameter.annotation is not parameter.empty:
            said += [f"takes {spelling}" for arm in _arms(parameter.annotation, names) for spelling in arm]
        yield f"{path} {name}", said


def _spellings(annotation: Any, names: ExportedNames) -> list[str]:
    """Return every way to write a whole type with the exported names of the classes in it."""
    return _joined(" | ", _arms(annotation, names))


def _arms(annotation: Any, names: ExportedNames) -> list[list[str]]:
    """Return the spellings of each alternative of a type. Modules are left out, since they may move."""
    origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
    if origin in (typing.Union, types.UnionType):
        return [arm for argument in arguments for arm in _arms(argument, names)]
    if origin is typing.Literal:
        return [[repr(argument)] for argument in arguments]
    if origin or isinstance(annotation, list):
        inner = _joined(", ", [_spellings(each, names) for each in (arguments if origin else annotation)])
        return [_joined("", [_spellings(origin, names) if origin else [""], ["["], inner, ["]"]])]
    if isinstance(annotation, typing.ForwardRef):
        annotation = annotation.__forward_arg__
    if isinstance(annotation, str):
        arms = re.split(r" \| (?![^[]*\])", re.sub(r"\b(\w+\.)+(?=\w)", "", annotation))
        return [_joined("", [_synonyms(word, names) for word in re.split(r"(\w+)", arm)]) for arm in arms]
    if annotation in (None, types.NoneType):
        return [["None"]]
    if inspect.isclass(annotation) and annotation in names:
        return [names[annotation]]
    name = "..." if annotation is ... else getattr(annotation, "__name__", type(annotation).__name__)
    return [[name, *_FORMER_NAMES.get(name, ())]]


def _synonyms(word: str, names: ExportedNames) -> list[str]:
    """Return the names of the class that a word of a quoted annotation may stand for."""
    aliases = (name for group in names.values() if word in group for name in group)
    return sorted({word, *aliases, *_FORMER_NAMES.get(word, ())})


def _joined(separator: str, choices: list[list[str]]) -> list[str]:
    return [separator.join(chosen) for chosen in itertools.product(*choices)]


def _default(value: Any) -> str:
    # An object's own fields are entries of its class, and its repr may hold an address.
    plain = isinstance(value, int | float | str | tuple | list | None) or type(value).__module__ == "torch"
    return f"default {value!r}" if plain else "optional"


class _Caught(BaseException):
    """Carries a parser past the command's handlers."""


def of_script(name: str, main: Callable[[], object]) -> Entries:
    """Yield a script's flags. It has one parser, or a help text that lists commands with a parser each."""
    parser, said = _start(main, name, "--help")
    if parser:
        yield from _options(name, parser)
        return
    yield name, []
    for command in dict.fromkeys(re.findall(r"^  ([a-z]+)(?= |$)", said, re.M)):
        if parser := _start(main, name, command)[0]:
            yield from _options(f"{name} {command}", parser)


def _start(main: Callable[[], object], *words: str) -> tuple[argparse.ArgumentParser | None, str]:
    """Run a script until it would parse its arguments."""

    def catch(parser: argparse.ArgumentParser, *_: Any, **__: Any) -> None:
        raise _Caught(parser)

    with (
        mock.patch.multiple(
            argparse.ArgumentParser, parse_known_args=catch, parse_known_intermixed_args=catch
        ),
        mock.patch.object(sys, "argv", list(words)),
        contextlib.redirect_stdout(io.StringIO()) as said,
        contextlib.suppress(SystemExit),
    ):
        try:
            main()
        except _Caught as caught:
            return caught.args[0], ""
    return None, said.getvalue()


def _options(path: str, parser: argparse.ArgumentParser) -> Entries:
    yield path, []
    positional = [action for action in parser._actions if not action.option_strings]
    for action in parser._actions:
        facts = [f"takes {choice}" for choice in action.choices or ()]
        facts.append("no value" if action.nargs == 0 else "a value")
        if action.nargs in ("*", "+"):
            facts.append("many values")
        if action.required and action.nargs != "*":
            facts.append(REQUIRED)
        elif action.default not in (None, [], argparse.SUPPRESS):
            facts.append(_default(action.default))
        for flag in action.option_strings or [f"#{positional.index(action) + 1}"]:
            yield f"{path} {flag}", facts


def of_config(schema: dict[str, Any], path: str = "config") -> Entries:
    """Yield the keys in the JSON schema of the config, or of the section at `path`."""

    def arms(node: dict[str, Any]) -> list[dict[str, Any]]:
        if "$ref" in node:
            return arms(schema["$defs"][node["$ref"].rpartition("/")[2]])
        if "anyOf" in node:
            return [arm for each in node["anyOf"] for arm in arms(each)]
        return [node, *(arms(node["items"]) if "items" in node else ())]

    def keys(path: str, section: dict[str, Any]) -> Entries:
        for key, node in section["properties"].items():
            facts = [REQUIRED] if key in section.get("required", ()) else []
            for arm in arms(node):
                choices = arm.get("enum") or ([arm["const"]] if "const" in arm else [])
                facts += [f"takes {what}" for what in map(repr, choices)] or [f"takes {arm.get('type')}"]
            sections = [arm for arm in arms(node) if "properties" in arm]
            if "default" in node and not sections:
                facts.append(f"default {json.dumps(node['default'])}".replace('"', "'"))
            yield f"{path} {key}", list(dict.fromkeys(facts))
            for inner in sections:
                yield from keys(f"{path} {key}", inner)

    yield path, [] if path == "config" else ["takes object"]
    yield from keys(path, schema)
