"""Converts between a file's tensors and a model's, which transformers renames and fuses as it loads."""

import copy
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial

from torch import Tensor
from transformers import PreTrainedModel

from hp_models._compat import (
    Concatenate,
    MergeModulelist,
    WeightConverter,
    WeightRenaming,
    dot_natural_key,
    get_model_conversion_mapping,
    record_weight_conversions,
    rename_source_key,
    revert_weight_conversion,
)
from hp_models.errors import ModelError


@dataclass
class TensorGroup:
    """The file tensors that are fused into one model tensor, or the one that is split into several."""

    first_name: str
    converter: WeightConverter | None
    patterns: dict[str, str] = field(default_factory=dict)  # each file key, with the pattern that it matches


def only_stacks(group: TensorGroup) -> bool:
    """Return whether a group's tensors are only stacked and concatenated, as single experts' matrices are."""
    operations = group.converter.operations if group.converter else ()
    return all(type(operation) in (MergeModulelist, Concatenate) for operation in operations)


class WeightConversion:
    """Sorts a file's `keys` into `groups`. `unused` has the keys that the model has no place for."""

    def __init__(self, model: PreTrainedModel, keys: list[str]) -> None:
        self._model = model
        state = model.state_dict()
        transforms = get_model_conversion_mapping(model)
        renamings = [t for t in transforms if isinstance(t, WeightRenaming)]
        converters = [t for t in transforms if isinstance(t, WeightConverter)]
        by_pattern = {pattern: converter for converter in converters for pattern in converter.source_patterns}
        groups: dict[str, TensorGroup] = {}
        self.unused: list[str] = []
        for key in sorted(keys, key=dot_natural_key):
            name, pattern = rename_source_key(key, renamings, converters, model.base_model_prefix, state)
            if name not in state and key in state:
                name, pattern = key, None
            if name in state:
                group = groups.setdefault(name, TensorGroup(name, by_pattern[pattern] if pattern else None))
                group.patterns[key] = pattern or key
            else:
                self.unused.append(key)
        self.groups = list(groups.values())
        record_weight_conversions(model, [t for t in transforms if t.was_used()])

    def to_model(self, group: TensorGroup, read: Callable[[str], Tensor]) -> dict[str, Tensor]:
        """Read a group's keys, and return the model's tensors that they make."""
        if group.converter is None:
            return {group.first_name: read(next(iter(group.patterns)))}
        converter = copy.deepcopy(group.converter)
        for key, pattern in group.patterns.items():
            converter.add_tensor(group.first_name, key, pattern, partial(read, key))  # type: ignore[arg-type]
        converted = converter.convert(group.first_name, model=self._model, config=self._model.config)
        return {name: value[0] if isinstance(value, list) else value for name, value in converted.items()}

    def to_file(self, group: TensorGroup, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Undo `to_model`, and return the tensors by their keys."""
        if group.converter is None:
            return dict.fromkeys(group.patterns, tensors[group.first_name])
        prefix = f"{self._model.base_model_prefix}."
        reverted = revert_weight_conversion(self._model, dict(tensors))
        found = {key.removeprefix(prefix): tensor for key, tensor in reverted.items()}
        if set(found) != {key.removeprefix(prefix) for key in group.patterns}:
            raise ModelError(
                f"{group.first_name} cannot be written back as {next(iter(group.patterns))}.\n"
                "Load the model and save it once with save_pretrained, and train that copy."
            )
        return {key: found[key.removeprefix(prefix)] for key in group.patterns}
