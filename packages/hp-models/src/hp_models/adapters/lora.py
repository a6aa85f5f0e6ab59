"""LoRA through peft. Whole modules and the embeddings of single tokens can be trained beside it."""

import importlib.util
import re
import warnings
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from hp_base import first_line, seed_of
from hp_kernels import bitsandbytes
from hp_models.adapters.experts import ExpertAdapters, factors_of, stacked_from_peft
from hp_models.adapters.settings import Lora, is_inside, matching_modules, read_directly, target_modules
from hp_models.architecture.modules import SCORE, SCORE_WEIGHT, name_of
from hp_models.errors import ModelError
from hp_parallel import fp32_parameters, is_expert_weight, keep_in_fp32

_TOKEN_ROWS = "token_rows"  # the module with what is added to the trained tokens' rows; checkpoints name it
PEFT_PREFIX = "base_model.model."


class Adapter:
    """Adds a LoRA adapter to `model`, and later merges or exports it. A frozen layer gets no adapter.

    `layers` names the decoder's layers, and `routers` the router of each MoE module. A model that `scores`
    has no head for its vocabulary in the export.
    """

    def __init__(
        self,
        model: PreTrainedModel,
        lora: Lora,
        layers: Sequence[str],
        routers: Mapping[str, str],
        *,
        scores: bool = False,
    ) -> None:
        self.lora, modules = lora, dict(model.named_modules())
        embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
        self._vocab_layers = {"embedding": name_of(model, embedding)}
        self._vocab_layers |= {} if scores else {"head": name_of(model, head)}
        self._tied, self._scores = embedding.weight is head.weight and not scores, scores
        self._embedding_scale = float(getattr(embedding, "embed_scale", 1.0))  # peft reads it the same way.

        # peft calls the modules that are trained in full "modules to save".
        patterns = [one for one in lora.also_train if not (scores and one == SCORE)]  # It trains anyway.
        chosen = [n for pattern in patterns for n in matching_modules(pattern, modules, "also_train")]
        in_full = {parameter for name in chosen for parameter in modules[name].parameters()}
        chosen += [name for name in self._vocab_layers.values() if modules[name].weight in in_full]
        self._modules_to_save = [
            n for n in modules if n in chosen and not any(n.startswith(f"{other}.") for other in chosen)
        ]
        first_names = {parameter: name for name, parameter in model.named_parameters()}
        # Each key of those modules' state has its parameter's name in the model, or None for a buffer.
        self._saved_state = {
            key: first_names.get(tensor)
            for name in self._modules_to_save
            for key, tensor in modules[name].state_dict(prefix=f"{name}.", keep_vars=True).items()
        }

        linear = {
            name: module
            for name, module in modules.items()
            if isinstance(module, nn.Linear | Conv1D)
            and (not layers or is_inside(name, layers))
            and not is_inside(name, routers.values())
            and module is not head
        }
        asked = target_modules(lora.targets, linear, modules)
        if lora.targets is None or list(lora.targets) == ["all-linear"]:
            asked -= read_directly(model)
        self.targets = [
            n for n, m in linear.items() if n in asked and m.weight.requires_grad and m.weight not in in_full
        ]
        if not self.targets:
            raise ModelError(
                "LoRA has no layer to adapt.\nWiden lora.targets, or narrow model.freeze and lora.also_train."
            )
        stacks = self._stacks_to_adapt(model, layers, in_full) if lora.experts else []
        self._transposed = {name for name in self.targets if isinstance(modules[name], Conv1D)}
        self._peft_config = _inject(model, lora, self.targets, modules, transposed=bool(self._transposed))
        self._experts = ExpertAdapters(model, stacks, lora.rank, lora.scale)
        for parameter in in_full:
            parameter.requires_grad_()

        weights = {kind: modules[name].weight for kind, name in self._vocab_layers.items()}
        kinds = [kind for kind, weight in weights.items() if lora.tokens and weight not in in_full]
        self._token_layers = kinds[:1] if self._tied else kinds
        if self._token_layers:
            rows = nn.ParameterDict()
            for kind in self._token_layers:
                rows[kind] = nn.Parameter(weights[kind].new_zeros(len(lora.tokens), weights[kind].shape[1]))
            rows.register_buffer("ids", torch.tensor(lora.tokens), persistent=False)
            model.add_module(_TOKEN_ROWS, rows)
        # What is added to a layer that stays in fp32 computes in fp32 too.
        added_to = {
            f"{n}.lora_{side}.default.weight": modules[n].weight for n in self.targets for side in "AB"
        }
        added_to |= {f"{_TOKEN_ROWS}.{kind}": weights[kind] for kind in self._token_layers}
        added_to |= {factor: model.get_parameter(n) for n in stacks for factor in factors_of(n)}
        in_fp32 = fp32_parameters(model)
        for name in (name for name, weight in added_to.items() if weight in in_fp32):
            keep_in_fp32(model, name)
        self._shapes = {
            n: p.shape for n, p in model.named_parameters() if ".lora_" in n or n.startswith(_TOKEN_ROWS)
        }
        self._continued: dict[str, Tensor] = {}

    def _stacks_to_adapt(
        self, model: PreTrainedModel, layers: Sequence[str], in_full: set[nn.Parameter]
    ) -> list[str]:
        if self.lora.dropout:
            raise ModelError(
                "peft has no dropout on stacked experts.\nSet lora.dropout=0, or lora.experts=false."
            )
        stacks = [
            name
            for name, weight in model.named_parameters()
            if is_expert_weight(name, weight) and is_inside(name, layers)
            if weight.requires_grad and weight not in in_full
        ]
        # Experts that are a list of linear layers are among the targets.
        if not stacks and not any(".experts." in name for name in self.targets):
            raise ModelError("lora.experts is set, and the model has no experts left to adapt.\nRemove it.")
        return stacks

    def __str__(self) -> str:
        counts = Counter(name.rpartition(".")[2] for name in self.targets)
        counts.update(f"the experts' {name.rpartition('.')[2]}" for name in self._experts.weights)
        layers = ", ".join(f"{kind} ({count})" for kind, count in counts.items())
        parts = [f"rank {self.lora.rank}, alpha {self.lora.alpha:g}, on {layers}"]
        if in_full := dict.fromkeys(re.sub(r"\.\d+\.", ".*.", name) for name in self._modules_to_save):
            parts.append(f"trained whole: {', '.join(in_full)}")
        if self._token_layers:
            parts.append(f"the rows of {len(self.lora.tokens)} token(s)")
        return "; ".join(parts)

    def name_in_model(self, name: str) -> str:
        """Return the name that a parameter of the base model has now. peft moves those of adapted layers."""
        module, _, key = name.rpartition(".")
        return f"{module}.base_layer.{key}" if f"{module}.lora_A.default.weight" in self._shapes else name

    def start_from(self, factors: Mapping[str, Tensor]) -> None:
        """Start from saved `factors`, by peft's keys. A ValueError names the first that does not fit."""
        empty = {name: torch.empty(shape, device="meta") for name, shape in self._shapes.items()}
        expected = self._peft_factors(empty)
        for key in sorted(expected.keys() | factors.keys()):
            if key not in expected or key not in factors or expected[key].shape != factors[key].shape:
                raise ValueError(key)
        self._continued = {n: factors[n.replace(".default.", ".")] for n in self._shapes if ".default." in n}
        for name, key in self._experts.peft_keys().items():
            self._continued[name] = stacked_from_peft(name, factors[key], self._shapes[name][0])

    def initial_weights(self, seed: int) -> Iterator[tuple[str, Tensor]]:
        """Yield the adapter's saved weights, or new ones as peft's: A like a linear layer, the rest zero."""
        for name, shape in self._shapes.items():
            value = torch.zeros(shape)
            if name in self._continued:
                value.copy_(self._continued[name])
            elif ".lora_A." in name:
                bound = shape[-1] ** -0.5
                value.uniform_(-bound, bound, generator=torch.Generator().manual_seed(seed_of(seed, name)))
            yield name, value

    def add_token_rows(self, model: PreTrainedModel, hooks: ExitStack) -> None:
        """Add the trained tokens' rows to the outputs of the embedding and the head, until `hooks` closes."""

        def after_embedding(_: nn.Module, args: tuple[Tensor, ...], out: Tensor) -> Tensor:
            rows: Any = model.get_submodule(_TOKEN_ROWS)
            added: Tensor = (args[0][..., None] == rows.ids).to(out.dtype) @ rows["embedding"]
            return out + added * self._embedding_scale

        def after_head(_: nn.Module, args: tuple[Tensor, ...], out: Tensor) -> Tensor:
            added = self.token_logits(model, args[0])
            return out.index_add(-1, *added) if added and out.numel() else out

        if "embedding" in self._token_layers:
            embedding = model.get_submodule(self._vocab_layers["embedding"])
            hooks.enter_context(embedding.register_forward_hook(after_embedding))
        if head := self._vocab_layers.get("head"):
            hooks.enter_context(model.get_submodule(head).register_forward_hook(after_head))

    @property
    def head_rows(self) -> str | None:
        """The name of the parameter that `token_logits` adds to the head's rows, if there is one."""
        kind = "embedding" if self._tied else "head"
        return f"{_TOKEN_ROWS}.{kind}" if kind in self._token_layers else None

    def token_logits(self, model: PreTrainedModel, hidden: Tensor) -> tuple[Tensor, Tensor] | None:
        """Return the ids of the trained tokens, [n], and what their rows add to the logits, [..., n]."""
        if not (name := self.head_rows):
            return None
        rows: Any = model.get_submodule(_TOKEN_ROWS)
        return rows.ids, F.linear(hidden, rows[name.rpartition(".")[2]])

    def read_trained(self, read: Callable[[str], Tensor]) -> dict[str, Tensor]:
        """Return every parameter that is trained, for `merged` and `peft_state_dict`."""
        names = dict.fromkeys([*self._shapes, *filter(None, self._saved_state.values())])
        names |= {SCORE_WEIGHT: None} if self._scores else {}
        return {name: read(name).float() for name in names}

    def merged(self, trained: Mapping[str, Tensor], name: str, pretrained: Tensor) -> Tensor:
        """Return a parameter of the base model with the adapter's change added to it."""
        module = name.removesuffix(".weight")
        if f"{module}.lora_A.default.weight" in trained:
            a, b = (trained[f"{module}.lora_{side}.default.weight"] for side in "AB")
            change = (b @ a).mul_(self.lora.scale)
            return (change.T if module in self._transposed else change).add_(pretrained)
        if name in self._experts.weights:
            return pretrained.float() + self._experts.change(trained, name)
        for kind in self._token_layers:
            if module == self._vocab_layers[kind] or (self._tied and module == self._vocab_layers["head"]):
                change = trained[f"{_TOKEN_ROWS}.{kind}"]
                return pretrained.float().index_add(0, torch.tensor(self.lora.tokens), change)
        return pretrained

    def peft_state_dict(
        self, trained: Mapping[str, Tensor], pretrained: Callable[[str], Tensor]
    ) -> dict[str, Tensor]:
        """Return the tensors of peft's adapter file. `pretrained(name)` reads a tensor of the base model."""
        state = self._peft_factors(trained)
        for layer in (self._vocab_layers[kind] for kind in self._token_layers):
            weight = self.merged(trained, f"{layer}.weight", pretrained(f"{layer}.weight"))
            state[f"{layer}.token_adapter.trainable_tokens_delta"] = weight[list(self.lora.tokens)]
        # peft loads a saved module's buffers too. Those in the live model may never have been loaded.
        state |= {key: trained[name] if name else pretrained(key) for key, name in self._saved_state.items()}
        state |= {SCORE_WEIGHT: trained[SCORE_WEIGHT]} if self._scores else {}
        return {PEFT_PREFIX + key: tensor for key, tensor in state.items()}

    def _peft_factors(self, trained: Mapping[str, Tensor]) -> dict[str, Tensor]:
        linear = {n.replace(".default.", "."): trained[n] for n in self._shapes if ".default." in n}
        return linear | self._experts.peft_state_dict(trained)

    def save_peft_config(self, folder: Path, base_model: str, revision: str | None) -> None:
        """Write adapter_config.json."""
        config = self._peft_config
        config.base_model_name_or_path, config.revision, config.inference_mode = base_model, revision, True
        config.target_parameters = self._experts.weights or None
        config.modules_to_save = self._modules_to_save or None
        if self._scores:
            config.task_type, config.modules_to_save = "SEQ_CLS", [*self._modules_to_save, SCORE]
        tokens = {self._vocab_layers[kind]: list(self.lora.tokens) for kind in self._token_layers}
        config.trainable_token_indices = tokens or None
        config.save_pretrained(str(folder))


def import_peft() -> Any:
    """Return peft, which is slow to import and which most runs do not need."""
    # peft would import bitsandbytes itself, which then asks the Hub for a kernel.
    if importlib.util.find_spec("bitsandbytes"):
        bitsandbytes()
    import peft

    return peft


def _inject(
    model: PreTrainedModel, lora: Lora, targets: list[str], modules: Collection[str], *, transposed: bool
) -> Any:
    """Adapt exactly the `targets` among the model's `modules`, and return a `LoraConfig` that does so."""
    peft = import_peft()
    # In an MoE model, peft reads a short name like gate_proj as the stacked experts too.
    short = {name.rpartition(".")[2] for name in targets}
    short_is_exact = [name for name in modules if name.rpartition(".")[2] in short] == targets
    names = sorted(short) if short_is_exact and not any("experts" in name for name in modules) else targets

    def new_config() -> Any:
        # Injection changes the config that it is given.
        return peft.LoraConfig(
            task_type="CAUSAL_LM",
            r=lora.rank,
            lora_alpha=int(lora.alpha) if lora.alpha == int(lora.alpha) else lora.alpha,
            lora_dropout=lora.dropout,
            target_modules=list(names),
            fan_in_fan_out=transposed,
            use_rslora=lora.use_rslora,
        )

    on_meta = next(model.parameters()).is_meta
    try:
        with warnings.catch_warnings(action="ignore"):
            peft.inject_adapter_in_model(new_config(), model, low_cpu_mem_usage=on_meta)
    except (ValueError, TypeError) as error:
        raise ModelError(f"peft cannot adapt this model: {first_line(error)}\nNarrow lora.targets.") from None
    adapted = [name.removesuffix(".lora_A") for name, _ in model.named_modules() if name.endswith(".lora_A")]
    if adapted != targets:
        raise ModelError(
            f"peft reads the targets otherwise, as with {min(set(adapted) ^ set(targets))}.\n"
            "Narrow lora.targets."
        )
    return new_config()
