"""Python objects in a config: records in memory as data, and functions as callbacks and metrics.

A checked config holds only what YAML can, so these are replaced or taken out before it is checked.
"""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from hp_trainer.config.sections.model_and_data import Source


def with_stored_records(content: Mapping[str, Any], store: Callable[[Any, str], str]) -> dict[str, Any]:
    """Return the config with each collection of records replaced by `store(records, key)`, an address."""
    data = content.get("data")
    if not isinstance(data, Mapping):
        return dict(content)
    sources = {
        key: stored_source(data[key], f"data.{key}", store)
        for key in ("source", "eval_source")
        if key in data
    }
    return {**content, "data": {**data, **sources}}


def stored_source(value: Any, key: str, store: Callable[[Any, str], str]) -> Any:
    """Return what `data.source` takes, with each collection of records in it replaced by an address."""
    if _names_a_source(value):
        if isinstance(value, Mapping) and "source" in value:
            return {**value, "source": stored_source(value["source"], key, store)}
        return value
    if isinstance(value, list | tuple) and all(_names_a_source(v) or _is_collection(v) for v in value):
        return [stored_source(item, f"{key}[{index}]", store) for index, item in enumerate(value)]
    return store(value, key) if _is_collection(value) else value


def without_functions(
    content: Mapping[str, Any], named: Sequence[str] = ()
) -> tuple[dict[str, Any], dict[str, list[Any]]]:
    """Return the config without its functions, and the entries of the keys that take them, as given.

    In the `named` keys, whose entries count by their place, each function leaves its name in <brackets>.
    """
    plain, entries = dict(content), dict[str, list[Any]]()
    for dotted in ("training.callbacks", "eval.metrics", *named):
        name, _, key = dotted.partition(".")
        section = plain.get(name)
        if isinstance(section, Mapping) and (given := section.get(key)) is not None:
            listed = entries[dotted] = list(given) if isinstance(given, list | tuple) else [given]
            kept = (entry for entry in listed if dotted in named or not callable(entry))
            names = [_placeholder(one) if callable(one) else one for one in kept]
            is_single = dotted in named and not isinstance(given, list | tuple)
            plain[name] = {**section, key: names[0] if is_single else names}
    return plain, entries


def entries_of(values: Mapping[str, Any], keys: Iterable[str]) -> dict[str, Sequence[Any]]:
    """Return what a checked config has in keys that take functions, as `without_functions` does."""
    return {key: [values[key]] if isinstance(values[key], str) else values[key] or [] for key in keys}


def _placeholder(function: Callable[..., Any]) -> str:
    return f"<{getattr(function, '__name__', type(function).__name__)}>"


def _names_a_source(value: Any) -> bool:
    """A record may have a `source` column too, but it has other columns beside it."""
    if isinstance(value, Mapping):
        return "source" in value and set(value) <= set(Source.model_fields)
    return isinstance(value, str | os.PathLike)


def _is_collection(value: Any) -> bool:
    # A DatasetDict is a mapping of collections, which hp-data refuses with the fix.
    return hasattr(value, "__iter__") and not isinstance(value, str) and type(value) is not dict
