"""A step's FLOPs, counted from the model's modules on `meta` and its config."""

import math
import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from torch import Tensor, nn

from hp_data import Sample
from hp_models import ModelWithLoss
from hp_monitor import Attention, Matmuls, ModelCost
from hp_parallel import is_expert_weight
from hp_trainer.trainer.batch import GlobalBatch

# These read a block's input, which needs no gradient unless something before it trains.
_FIRST_IN_BLOCK = re.compile(
    r"(\b(q|k|v|qkv|q_a|kv_a)_proj\w*|c_attn|query_key_value)\.(base_layer\.|lora_A\.\w+\.)?weight$"
)


class FlopCounter:
    """It counts the FLOPs of a batch's forward and backward passes. Make it before the model is laid out."""

    def __init__(self, wrapper: ModelWithLoss) -> None:
        model, self._depths = wrapper.model, 1 + wrapper.objective.mtp_depth
        text, head = model.config.get_text_config(decoder=True), model.get_output_embeddings()
        media = [model.get_submodule(name) for name in wrapper.vision.parts] if wrapper.vision else []
        rows = any("token_rows.embedding" in name for name, _ in model.named_parameters())
        trains = rows or _trains([model.get_input_embeddings(), *media])
        kinds, settings = vars(text).get("layer_types") or [], text.to_dict()
        body, layers = Matmuls(), []
        for index, block in enumerate(wrapper.blocks):
            norm = next(
                (p for name, p in block.named_parameters() if p.ndim == 1 and "bias" not in name), None
            )
            reached = trains or (norm is not None and norm.requires_grad)
            trains = trains or _trains([block])
            body += _matmuls(block, wrapper.family.active_experts, first=reached, others=trains)
            # A recurrence multiplies by its state as a linear layer does by its weight.
            state = sum(wrapper.stateful.state_products.get(module, 0) for module in block.modules())
            body += Matmuls(state, state, state) if trains else Matmuls(state)
            attention = [module for module in block.modules() if _attends(module, wrapper)]
            if attention and (heads := getattr(text, "num_attention_heads", None)):
                kind = kinds[min(index, len(kinds) - 1)] if kinds else "sliding_attention"
                # Layers may differ in the width of their heads.
                own = vars(attention[0]).get("head_dim") or settings.get("head_dim")
                key = settings.get("qk_head_dim") or own or text.hidden_size // heads
                window = settings.get("sliding_window") if "sliding" in kind else None
                chunk = wrapper.family.attention_chunk if kind == "chunked_attention" else None
                width = heads * (key + (settings.get("v_head_dim") or key))
                layers.append(Attention(width, trains, True, window, chunk))
        joining = 2 * text.hidden_size**2 * wrapper.objective.mtp_depth
        size = head.weight.numel()
        self._text = ModelCost(
            body + Matmuls(joining, joining, joining),
            layers,
            Matmuls(size, size if head.weight.requires_grad else 0, size),
        )
        self._vision, self._tower = wrapper.vision, _VisionTower(model, media) if media else None

    def of_samples(self, samples: Sequence[Sample]) -> float:
        """Return the FLOPs of the samples' text, as if no prefix were shared."""
        targets = sum(int(np.count_nonzero(sample.weights)) for sample in samples)
        return self._text.flops([len(sample) for sample in samples], targets * self._depths)

    def saved(self, batch: GlobalBatch) -> float:
        """Return the FLOPs of `of_samples` that this rank's shared prefixes save."""
        batches = [one for one in batch.micro_batches if one.shared.any()]
        asked = sum(int(np.count_nonzero(sample.weights)) for one in batches for sample in one.samples)
        prefixes = [count for one in batches for count in one.shared.tolist()]
        return self._text.flops(prefixes, asked - sum(len(one.targets) for one in batches))

    def of_media(self, batch: GlobalBatch) -> float:
        """Return the FLOPs of this rank's media, whose sizes only it has seen, less those that were kept."""
        if not (self._tower and self._vision):
            return 0.0
        flops, hits = 0.0, self._vision.cache.hits.copy() if self._vision.cache else Counter()
        for micro_batch in batch.micro_batches:
            for (_, medium), pixels in zip(micro_batch.media, micro_batch.pixels, strict=True):
                hits[medium.content] -= 1
                flops += self._tower.flops(medium.slots, pixels) if hits[medium.content] < 0 else 0
        return flops


class _VisionTower:
    """A vision tower's FLOPs.

    Its embedding and blocks work on patches, and the layers after them on tokens.
    """

    def __init__(self, model: Any, parts: list[nn.Module]) -> None:
        tower, self._config = model.get_encoder("image"), model.config.vision_config
        lists = (module for module in tower.modules() if isinstance(module, nn.ModuleList))
        blocks, trains = max(lists, key=len), _trains([tower])
        embedding = next(m for m in tower.modules() if isinstance(m, nn.Conv2d | nn.Conv3d | nn.Linear))
        whole = sum((_matmuls(part, 1, first=trains, others=trains) for part in parts), Matmuls())
        inner = _matmuls(blocks, 1, first=trains, others=trains)
        first = _matmuls(embedding, 1, first=trains, others=trains)
        self._joining = whole + Matmuls(
            *(-a - b for a, b in zip(vars(inner).values(), vars(first).values(), strict=True))
        )
        settings = vars(self._config)
        window = (
            (settings["window_size"] // self._config.patch_size) ** 2 if "window_size" in settings else None
        )
        layers = [
            Attention(
                2 * self._config.hidden_size,
                trains,
                False,
                chunk=None if at in settings.get("fullatt_block_indexes", ()) else window,
            )
            for at in range(len(blocks))
        ]
        self._cost = ModelCost(inner + Matmuls(first.weights, first.trained), layers)

    def flops(self, slots: int, pixels: Mapping[str, Tensor]) -> float:
        if (grid := pixels.get("image_grid_thw", pixels.get("video_grid_thw"))) is not None:
            frames, patches = int(grid[0, 0]), int(grid[0, 1:].prod())
        elif len(shape := next(t for key, t in pixels.items() if key.startswith("pixel_values")).shape) == 3:
            frames, patches = shape[:2]  # The processor has cut the patches out.
        else:
            frames = math.prod(shape[:-3])
            patches = math.prod(side // self._config.patch_size for side in shape[-2:])
        return self._cost.flops([patches] * frames) + self._joining.flops(slots)


def _attends(module: nn.Module, wrapper: ModelWithLoss) -> bool:
    return "Attention" in type(module).__name__ and module not in wrapper.stateful.state_products


def _trains(modules: Iterable[nn.Module]) -> bool:
    return any(parameter.requires_grad for module in modules for parameter in module.parameters())


def _matmuls(module: nn.Module, active_experts: int, *, first: bool, others: bool) -> Matmuls:
    """Count a module's matmuls.

    `first` and `others` say whether its first and other projections' inputs need gradients.
    """
    tables = {p for inner in module.modules() if isinstance(inner, nn.Embedding) for p in inner.parameters()}
    total = Matmuls()
    for name, parameter in module.named_parameters():
        if parameter.ndim < 2 or parameter in tables or "bias" in name or "A_log" in name:
            continue
        size: float = parameter.numel()
        if listed := re.match(r"(.*\bexperts)\.\d+\.", name):
            size *= active_experts / len(list(module.get_submodule(listed[1]).children()))
        elif is_expert_weight(name, parameter):
            size *= active_experts / len(parameter)
        total += Matmuls(
            size,
            size if parameter.requires_grad else 0,
            size if (first if _FIRST_IN_BLOCK.search(name) else others) else 0,
        )
    return total
