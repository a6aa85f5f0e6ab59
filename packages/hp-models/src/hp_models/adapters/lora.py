"""LoRA through peft, with whole modules and single tokens' rows trained beside it."""

import re
import warnings
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from hp_models.architecture.build import name_of
from hp_models.architecture.random_init import seed_of
from hp_models.errors import ModelError, first_line

_ROWS = "token_rows"
_IN_FILE = "base_model.model."


@dataclass(frozen=True, kw_only=True)
class Lora:
    """`targets` and `also_train` hold the ends of module names, as `q_proj`, or regexes."""

    rank: int
    alpha: float
    dropout: float = 0.0
    targets: Sequence[str] | None = None  # None: the decoder's linear layers, less routers
    also_train: Sequence[str] = ()
    tokens: Sequence[int] = ()  # whose rows in the embedding and the head are trained


class Adapter:
    """Making it changes `model`. What was frozen before gets no adapter."""

    def __init__(
        self, model: PreTrainedModel, lora: Lora, layers: Sequence[str], routers: Mapping[str, str]
    ) -> None:
        self.lora, modules = lora, dict(model.named_modules())
        embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
        self._ends = {"embedding": name_of(model, embedding), "head": name_of(model, head)}
        self._tied = embedding.weight is head.weight
        chosen = [name for pattern in lora.also_train for name in _matching(pattern, modules, "also_train")]
        whole = {parameter for name in chosen for parameter in modules[name].parameters()}
        chosen += [name for name in self._ends.values() if modules[name].weight in whole]
        self._whole = [
            n for n in modules if n in chosen and not any(n.startswith(f"{other}.") for other in chosen)
        ]
        self._kept = {
            name: model.state_dict(keep_vars=True)[name] for name in _state_of(modules, self._whole)
        }
        self._first_names = {parameter: name for name, parameter in model.named_parameters()}
        self._saved = {name: self._first_names.get(tensor) for name, tensor in self._kept.items()}
        linear = {
            name: module
            for name, module in modules.items()
            if isinstance(module, nn.Linear | Conv1D)
            and name.startswith(tuple(f"{layer}." for layer in layers) or "")
            and not f"{name}.".startswith(tuple(f"{router}." for router in routers.values()))
            and module is not head
        }
        asked = (
            linear
            if lora.targets in (None, ["all-linear"])
            else _targets(lora.targets or (), linear, modules)
        )
        self.targets = [
            n for n, m in linear.items() if n in asked and m.weight.requires_grad and m.weight not in whole
        ]
        if not self.targets:
            raise ModelError(
                "LoRA has no layer to adapt.\nWiden lora.targets, or narrow model.freeze and lora.also_train."
            )
        self._transposed = {name for name in self.targets if isinstance(modules[name], Conv1D)}
        self._scale_of_embedding = float(getattr(embedding, "embed_scale", 1.0))  # as peft reads it
        self._config = _inject(model, lora, self.targets, modules, bool(self._transposed))
        for parameter in whole:
            parameter.requires_grad_()
        ends = [end for end, name in self._ends.items() if lora.tokens and modules[name].weight not in whole]
        self._row_ends = ends[:1] if self._tied else ends
        if self._row_ends:
            # What is added to the source's rows.
            rows = {
                e: nn.Parameter(
                    modules[self._ends[e]].weight.new_zeros(
                        len(lora.tokens), modules[self._ends[e]].weight.shape[1]
                    )
                )
                for e in self._row_ends
            }
            model.add_module(_ROWS, nn.ParameterDict(rows))
            model.get_submodule(_ROWS).register_buffer("ids", torch.tensor(lora.tokens), persistent=False)
        self._shapes = {
            n: p.shape for n, p in model.named_parameters() if ".lora_" in n or n.startswith(_ROWS)
        }

    def __str__(self) -> str:
        kinds = Counter(name.rpartition(".")[2] for name in self.targets)
        text = f"rank {self.lora.rank}, alpha {self.lora.alpha:g}, on " + ", ".join(
            f"{k} ({n})" for k, n in kinds.items()
        )
        whole = dict.fromkeys(re.sub(r"\.\d+\.", ".*.", name) for name in self._whole)
        text += f"; trained whole: {', '.join(whole)}" if whole else ""
        return text + (f"; the rows of {len(self.lora.tokens)} token(s)" if self._row_ends else "")

    def name_in_model(self, name: str) -> str:
        module, _, key = name.rpartition(".")
        return f"{module}.base_layer.{key}" if f"{module}.lora_A.default.weight" in self._shapes else name

    def first_weights(self, seed: int) -> Iterator[tuple[str, Tensor]]:
        """As peft draws them: A like a linear layer's weight, and the rest zero."""
        for name, shape in self._shapes.items():
            value = torch.zeros(shape)
            if ".lora_A." in name:
                bound = shape[1] ** -0.5
                value.uniform_(-bound, bound, generator=torch.Generator().manual_seed(seed_of(seed, name)))
            yield name, value

    def add_token_rows(self, model: PreTrainedModel, hooks: ExitStack) -> None:
        def embedded(_: nn.Module, given: tuple[Tensor, ...], out: Tensor) -> Tensor:
            rows: Any = model.get_submodule(_ROWS)
            added: Tensor = (given[0][..., None] == rows.ids).to(out.dtype) @ rows["embedding"]
            return out + added * self._scale_of_embedding

        def scored(_: nn.Module, given: tuple[Tensor, ...], out: Tensor) -> Tensor:
            added = self.token_logits(model, given[0])
            return out.index_add(-1, *added) if added and out.numel() else out

        if "embedding" in self._row_ends:
            hooks.enter_context(model.get_submodule(self._ends["embedding"]).register_forward_hook(embedded))
        hooks.enter_context(model.get_submodule(self._ends["head"]).register_forward_hook(scored))

    def token_logits(self, model: PreTrainedModel, hidden: Tensor) -> tuple[Tensor, Tensor] | None:
        """The tokens whose rows are trained, and what that adds to their logits."""
        if (end := "embedding" if self._tied else "head") not in self._row_ends:
            return None
        rows: Any = model.get_submodule(_ROWS)
        return rows.ids, F.linear(hidden, rows[end])

    def read(self, read: Callable[[str], Tensor]) -> dict[str, Tensor]:
        """The adapter's own tensors, for `merged` and `write`."""
        return {name: read(name) for name in self._shapes}

    def merged(self, own: Mapping[str, Tensor], name: str, start: Tensor) -> Tensor:
        """A parameter of the source, with what the adapter adds to it."""
        module = name.removesuffix(".weight")
        if f"{module}.lora_A.default.weight" in own:
            a, b = (own[f"{module}.lora_{side}.default.weight"] for side in "AB")
            change = b @ a * (self.lora.alpha / self.lora.rank)
            return start.float() + (change.T if module in self._transposed else change)
        for end in self._row_ends:
            if module == self._ends[end] or (self._tied and module == self._ends["head"]):
                return start.float().index_add(0, torch.tensor(self.lora.tokens), own[f"{_ROWS}.{end}"])
        return start

    def whole_modules(self, read: Callable[[str], Tensor]) -> dict[str, Tensor]:
        return {name: read(first) if first else self._kept[name].cpu() for name, first in self._saved.items()}

    def peft_state_dict(
        self, own: Mapping[str, Tensor], whole: Mapping[str, Tensor], pretrained: Callable[[str], Tensor]
    ) -> dict[str, Tensor]:
        """Return the tensors of peft's adapter file. `pretrained(name)` reads a tensor of the base model."""
        tensors = {name.replace(".default.", "."): tensor for name, tensor in own.items() if ".lora_" in name}
        for name in (self._ends[end] for end in self._row_ends):
            rows = self.merged(own, f"{name}.weight", pretrained(f"{name}.weight"))[list(self.lora.tokens)]
            tensors[f"{name}.token_adapter.trainable_tokens_delta"] = rows
        return {_IN_FILE + name: tensor for name, tensor in (tensors | dict(whole)).items()}

    def save_peft_config(self, folder: Path, base_model: str, revision: str | None) -> None:
        """Write adapter_config.json."""
        self._config.base_model_name_or_path = base_model
        self._config.revision, self._config.inference_mode = revision, True
        self._config.modules_to_save = self._whole or None
        self._config.trainable_token_indices = {
            self._ends[end]: list(self.lora.tokens) for end in self._row_ends
        } or None
        self._config.save_pretrained(str(folder))


def _state_of(modules: Mapping[str, nn.Module], names: Sequence[str]) -> list[str]:
    return [key for name in names for key in modules[name].state_dict(prefix=f"{name}.")]


def _matching(pattern: str, names: Collection[str], key: str) -> list[str]:
    found = [name for name in names if name and f".{name}".endswith(f".{pattern}")]
    try:
        found = found or [name for name in names if name and re.search(pattern, name)]
    except re.error as error:
        raise ModelError(f"lora.{key}: {pattern!r} is no name and no regex ({error}).\nCorrect it.") from None
    if not found:
        kinds = dict.fromkeys(
            end for name in names if not (end := name.rpartition(".")[2]).isdecimal() and end
        )
        raise ModelError(f"lora.{key}: {pattern!r} matches no module.\nThere are {', '.join(kinds)}.")
    return found


def _targets(patterns: Sequence[str], linear: Collection[str], modules: Collection[str]) -> set[str]:
    found: set[str] = set()
    for pattern in patterns:
        exact = [name for name in modules if f".{name}".endswith(f".{pattern}")]
        if exact and not any(f"{name}.".startswith(tuple(f"{e}." for e in exact)) for name in linear):
            raise ModelError(
                f"lora.targets: {exact[0]} cannot take an adapter, which only the decoder's "
                "linear layers do.\n"
                "Move it to lora.also_train, which trains it whole."
            )
        found.update(_matching(pattern, linear, "targets"))
    return found


def _inject(
    model: PreTrainedModel, lora: Lora, targets: list[str], modules: Collection[str], transposed: bool
) -> Any:
    # Slow to import, and most runs have no adapter.
    from peft import LoraConfig, inject_adapter_in_model

    # In an MoE model, peft reads a short name like gate_proj as the stacked experts too.
    short = {name.rpartition(".")[2] for name in targets}
    same = [name for name in modules if name.rpartition(".")[2] in short] == targets
    names = sorted(short) if same and not any("experts" in name for name in modules) else targets

    def config() -> Any:
        return LoraConfig(
            task_type="CAUSAL_LM",
            r=lora.rank,
            lora_alpha=int(lora.alpha) if lora.alpha == int(lora.alpha) else lora.alpha,  # type: ignore[arg-type]
            lora_dropout=lora.dropout,
            target_modules=list(names),
            fan_in_fan_out=transposed,
        )

    try:
        with warnings.catch_warnings(action="ignore"):
            inject_adapter_in_model(config(), model, low_cpu_mem_usage=next(model.parameters()).is_meta)
    except (ValueError, TypeError) as error:
        raise ModelError(f"peft cannot adapt this model: {first_line(error)}\nNarrow lora.targets.") from None
    adapted = [name.removesuffix(".lora_A") for name, _ in model.named_modules() if name.endswith(".lora_A")]
    if adapted != targets:
        raise ModelError(
            f"peft reads the targets otherwise, as with {min(set(adapted) ^ set(targets))}.\n"
            "Narrow lora.targets."
        )
    return config()
