"""Experts that the files hold one by one, of which a rank reads only its part."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from hp_models._compat import Concatenate, MergeModulelist
from hp_models.io.conversion import TensorGroup, WeightConversion


@dataclass(frozen=True)
class StackedInFiles:
    """It stands for a group's tensor [experts, rows, columns], and reads what is sliced from it."""

    shape: torch.Size
    group: TensorGroup
    conversion: WeightConversion
    read: Callable[[str], Tensor]
    meta_tensors: Mapping[str, Tensor]

    @staticmethod
    def suits(group: TensorGroup) -> bool:
        """Return whether the group's matrices are only stacked, and perhaps joined one below the other."""
        operations = group.converter.operations if group.converter else ()
        steps = [(type(one), vars(one).get("dim")) for one in operations]
        return steps in ([(MergeModulelist, 0)], [(MergeModulelist, 0), (Concatenate, 1)])

    def detach(self) -> "StackedInFiles":
        return self

    def __getitem__(self, box: tuple[slice, slice, slice]) -> Tensor:
        (experts, rows, columns), group = box, self.group
        assert group.converter
        own_rows, start = dict[str, slice](), 0
        for pattern in group.converter.source_patterns:
            if keys := [key for key, matched in group.patterns.items() if matched == pattern]:
                own = slice(max(rows.start - start, 0), max(rows.stop - start, 0))
                own_rows |= dict.fromkeys(keys[experts], own)
                start += len(self.meta_tensors[keys[0]])
        some = TensorGroup(group.first_name, group.converter, {key: group.patterns[key] for key in own_rows})
        return self.conversion.to_model(some, lambda key: self.read(key)[own_rows[key], columns])[
            group.first_name
        ]
