"""Between a file's tensors and a model's, which transformers renames and fuses as it loads."""

import copy
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial

from torch import Tensor
from transformers import PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    WeightConverter,
    WeightRenaming,
    dot_natural_key,
    rename_source_key,
    revert_weight_conversion,
)

from hp_models.errors import ModelError


@dataclass
class Group:
    """File tensors that become one model tensor, or one that becomes several."""

    first_name: str
    converter: WeightConverter | None
    patterns: dict[str, str] = field(default_factory=dict)  # each file key, and the pattern that it met


class Naming:
    def __init__(self, model: PreTrainedModel, keys: list[str]) -> None:
        self._model = model
        state = model.state_dict()
        transforms = get_model_conversion_mapping(model)
        renamings = [t for t in transforms if isinstance(t, WeightRenaming)]
        converters = [t for t in transforms if isinstance(t, WeightConverter)]
        by_pattern = {pattern: converter for converter in converters for pattern in converter.source_patterns}
        groups: dict[str, Group] = {}
        self.unused: list[str] = []
        for key in sorted(keys, key=dot_natural_key):
            name, pattern = rename_source_key(key, renamings, converters, model.base_model_prefix, state)
            if name not in state and key in state:
                name, pattern = key, None
            if name in state:
                group = groups.setdefault(name, Group(name, by_pattern[pattern] if pattern else None))
                group.patterns[key] = pattern or key
            else:
                self.unused.append(key)
        self.groups = list(groups.values())
        # Where from_pretrained notes them, and revert_weight_conversion looks.
        model._weight_conversions = [t for t in transforms if t.was_used()]  # type: ignore[assignment]

    def to_model(self, group: Group, read: Callable[[str], Tensor]) -> dict[str, Tensor]:
        if group.converter is None:
            return {group.first_name: read(next(iter(group.patterns)))}
        converter = copy.deepcopy(group.converter)
        for key, pattern in group.patterns.items():
            converter.add_tensor(group.first_name, key, pattern, partial(read, key))  # type: ignore[arg-type]
        converted = converter.convert(group.first_name, model=self._model, config=self._model.config)
        return {name: value[0] if isinstance(value, list) else value for name, value in converted.items()}

    def to_file(self, group: Group, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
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
