"""Tensor parallelism: layers compute as they always do on their rank's shards, between collectives."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from hp_mesh import Axis, MeshContext
from hp_parallel._compat import tree_map_only
from hp_parallel.collectives import all_gather, all_reduce, local_chunk, reduce_scatter, share_gradient
from hp_parallel.plan.plan import Plan
from hp_parallel.plan.styles import ROWWISE_STYLES, Custom, base_layer
from hp_parallel.tensor_parallel.sequence_parallel import (
    TOKEN_DIM,
    apply_sequence_parallel,
    ends_region,
    find_regions,
)
from hp_parallel.wrapping import Forward, replace_forward, wrap_forward


def apply_tensor_parallel(model: nn.Module, blocks: Sequence[str], plan: Plan, mesh: MeshContext) -> None:
    """Give each module the collectives of its style. Call it before the parameters are sharded."""
    tp, modules = mesh.tp, dict(model.named_modules())
    regions = find_regions(modules, blocks, plan)
    for name, style in plan.styles.items():
        module = modules.get(name)
        if module is None:
            continue
        layer: Any = base_layer(module)
        if hasattr(layer, "nf") and "colwise" in str(style):
            layer.nf //= tp.size  # GPT-2's Conv1D shapes its output by it.
        if isinstance(style, Custom):
            replace_forward(module, style.compute, mesh)
        elif style == "colwise_gather_output":
            wrap_forward(module, _gather_output, tp)
        elif style in ROWWISE_STYLES:
            scatter = ends_region(name, regions, plan)
            wrap_forward(module, _rowwise, _without_bias(layer), tp, style != "rowwise", scatter)
        elif style == "vocab" and isinstance(module, nn.Embedding):
            vocab, padding = tp.share(module.num_embeddings), module.padding_idx
            module.padding_idx = padding - vocab.start if padding is not None and padding in vocab else None
            wrap_forward(module, _vocab_parallel_embedding, vocab, tp)
        elif style == "vocab" and plan.same_output:
            wrap_forward(module, _gather_logits, len(module.get_parameter("weight")), tp)
    if plan.sequence_parallel:
        apply_sequence_parallel(modules, blocks, regions, plan, tp)
    if plan.same_output and tp.size > 1:
        wrap_forward(model, _share_output_gradients, tp)


def _without_bias(layer: nn.Module) -> nn.Module | None:
    """Leave the bias out of a layer's forward, and return the layer if it has one."""
    if dict(layer.named_parameters()).get("bias") is None:
        return None
    replace_forward(layer, _matmul)
    return layer


def _matmul(layer: Any, x: Tensor) -> Tensor:
    return F.linear(x, layer.weight) if isinstance(layer, nn.Linear) else x @ layer.weight


def _gather_output(forward: Forward, tp: Axis, x: Tensor) -> Tensor:
    return all_gather(forward(x), tp, -1)


def _rowwise(forward: Forward, biased: Any, tp: Axis, split_input: bool, scatter: bool, x: Tensor) -> Tensor:
    part = forward(local_chunk(x, tp, -1) if split_input else x)
    total = reduce_scatter(part, tp, TOKEN_DIM) if scatter else all_reduce(part, tp)
    # FSDP swaps a layer's parameters, so the bias is looked up at each call.
    return total if biased is None else total + biased.bias


def _vocab_parallel_embedding(forward: Forward, vocab: range, tp: Axis, ids: Tensor) -> Tensor:
    owned = (ids >= vocab.start) & (ids < vocab.stop)
    return all_reduce(forward((ids - vocab.start) * owned) * owned[..., None], tp)


def _gather_logits(forward: Forward, vocab_size: int, tp: Axis, x: Tensor) -> Tensor:
    # The shards may be uneven, which an all-gather cannot take.
    vocab = tp.share(vocab_size)
    return all_reduce(F.pad(forward(x), (vocab.start, vocab_size - vocab.stop)), tp)


def _share_output_gradients(forward: Forward, tp: Axis, *args: Any, **kwargs: Any) -> Any:
    output = forward(*args, **kwargs)
    if not torch.is_grad_enabled():
        return output
    return tree_map_only(
        Tensor, lambda tensor: share_gradient(tensor, tp) if tensor.requires_grad else tensor, output
    )
