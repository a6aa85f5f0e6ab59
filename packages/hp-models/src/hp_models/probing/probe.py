"""Finds a model's fastest exact execution path, by comparing losses and gradients with its own eager ones."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel

from hp_models.architecture.families import Family
from hp_models.architecture.random_init import preserved_rng
from hp_models.errors import model_fault
from hp_models.forward.attention import PACKED
from hp_models.forward.execution_path import ExecutionPath
from hp_models.forward.prepare import document_paths
from hp_models.model_with_loss import ModelWithLoss
from hp_models.probing.causality import require_causal
from hp_models.probing.tiny import random_model, silenced, tiny_model

_LENGTHS = (7, 13, 9, 11)
_PREFIX_LENGTHS = (0, 0, 6, 3)  # Each document shares this many tokens with the one before it.
_TOLERANCE = 1e-3
_NOISY = "the model has dropout or noise, which each copy draws anew"
_FASTEST_FIRST = (
    ExecutionPath(),
    ExecutionPath("sdpa"),
    ExecutionPath("eager"),
    ExecutionPath(PACKED, chunked_head=False),
    ExecutionPath("sdpa", chunked_head=False),
)
_OWN_CODE = ExecutionPath("eager", chunked_head=False)  # This is the reference, so it needs no comparison.

# It holds each target's loss under "the loss", and then each gradient.
Outcome = dict[str, Tensor]


def probe(config: PreTrainedConfig, *, trust_remote_code: bool = False) -> ExecutionPath:
    """Return the fastest way to run this model that gives its own result, as found on a tiny random copy.

    Raise ModelError if the model is not causal, or cannot be run to find that out.
    """
    with silenced(), preserved_rng(), torch.enable_grad():
        try:
            reference = tiny_model(config, trust_remote_code=trust_remote_code)
        except Exception as error:
            fault = model_fault(error)
            require_causal(config, None, trust_remote_code)
            return _with_note(_OWN_CODE, fault)
        require_causal(config, reference, trust_remote_code)
        tiny_config, documents = reference.config, _documents(Family.of(reference.config).vocab_size)
        try:
            expected = _reference_outcome(reference, documents)
            noise = _NOISY if _draws_random_numbers(reference, documents[1]) else None
        except Exception as error:  # A shrunk config may upset the model in any way.
            return _with_note(_OWN_CODE, model_fault(error))
        del reference
        faults: list[str] = []
        for path in _FASTEST_FIRST:
            try:
                model = ModelWithLoss(random_model(tiny_config, path.attention, trust_remote_code), path)
                calls = _recorded_calls(model)
                mismatch, unshared = _try_path(model, documents, expected)
            except Exception as error:  # A model that does not take this path may fail in any way.
                mismatch, unshared = model_fault(error), None
            if mismatch is None:
                path = replace(path, unshared=(noise or unshared) if path.packed else None)
                path = replace(path, ends_on_last_layer=calls == [*model.blocks, model])
                return _with_note(path, faults[0]) if faults else path
            faults.append(mismatch)
        return _with_note(_OWN_CODE, faults[0])


def _recorded_calls(model: ModelWithLoss) -> list[nn.Module]:
    """Return a list to which each block, and the model itself, adds itself as its forward ends."""
    calls: list[nn.Module] = []
    for module in (*model.blocks, model):
        module.register_forward_hook(lambda called, *_: calls.append(called))
    return calls


def _documents(vocab_size: int) -> list[Tensor]:
    generator = torch.Generator().manual_seed(0)
    documents = [torch.randint(vocab_size // 2, vocab_size, (n,), generator=generator) for n in _LENGTHS]
    for before, document, length in zip(documents, documents[1:], _PREFIX_LENGTHS[1:], strict=False):
        document[:length] = before[:length]
    return documents


@torch.no_grad()
def _draws_random_numbers(model: PreTrainedModel, document: Tensor) -> bool:
    before = torch.get_rng_state()
    model.train()(input_ids=document[None], use_cache=False)
    return not torch.equal(before, torch.get_rng_state())


def _try_path(
    model: ModelWithLoss, documents: list[Tensor], expected: Outcome
) -> tuple[str | None, str | None]:
    """Return what is wrong with the model's path, and what is wrong with it only under prefix sharing."""
    unshared = None
    if model.path.packed:
        try:
            mismatch = _mismatch(_path_outcome(model, documents, _PREFIX_LENGTHS), expected)
        except Exception as error:  # A model that counts its own positions may fail in any way.
            mismatch = model_fault(error)
        if mismatch is None:
            return None, None
        unshared = f"with shared prefixes, {mismatch}"
    return _mismatch(_path_outcome(model, documents, [0] * len(documents)), expected), unshared


def _reference_outcome(model: PreTrainedModel, documents: list[Tensor]) -> Outcome:
    logits = [model(input_ids=ids[None], use_cache=False).logits[0, :-1] for ids in documents]
    losses = F.cross_entropy(torch.cat(logits), torch.cat([ids[1:] for ids in documents]), reduction="none")
    return _outcome(model, losses.sum(), losses.detach())


def _path_outcome(model: ModelWithLoss, documents: list[Tensor], prefix_lengths: Sequence[int]) -> Outcome:
    outputs, pairs = [], list(zip(documents, prefix_lengths, strict=True))
    for batch in [pairs] if model.path.packed else [[pair] for pair in pairs]:
        own, shared = [ids[prefix:] for ids, prefix in batch], torch.tensor([prefix for _, prefix in batch])
        positions = torch.cat([torch.arange(prefix, len(ids)) for ids, prefix in batch])
        cu_seqlens = torch.tensor([0, *accumulate(map(len, own))])
        loss_positions = torch.cat([path[:-1] for path in document_paths(cu_seqlens, shared)])
        targets = torch.cat([ids[1:] for ids, _ in batch])
        tensors = (torch.cat(own), positions, cu_seqlens, loss_positions, targets, torch.ones(len(targets)))
        outputs.append(model(model.prepare(*tensors, shared=shared)))
    total = torch.stack([output.total for output in outputs]).sum()
    return _outcome(model.model, total, torch.cat([output.per_row for output in outputs]))


def _outcome(model: PreTrainedModel, total: Tensor, losses: Tensor) -> Outcome:
    trainable = {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
    gradients = torch.autograd.grad(
        total, list(trainable.values()), allow_unused=True, materialize_grads=True
    )
    return {"the loss": losses} | {
        f"the gradient of {name}": gradient for name, gradient in zip(trainable, gradients, strict=True)
    }


def _mismatch(found: Outcome, expected: Outcome) -> str | None:
    # The floor keeps a gradient that is nearly zero from failing on its rounding.
    floor = 1e-4 * torch.stack([tensor.norm() for tensor in list(expected.values())[1:]]).norm()
    for name, tensor in expected.items():
        error = float((found[name] - tensor).norm() / (tensor.norm() + floor))
        if not error < _TOLERANCE:
            return f"{name} is off by {error:.1e} in a small copy"
    return None


def _with_note(path: ExecutionPath, fault: str) -> ExecutionPath:
    slower = []
    if not path.packed:
        slower.append(f"one document at a time, with its own {path.attention} attention")
    if not path.chunked_head:
        slower.append("with its full logits")
    note = f"this model runs {' and '.join(slower)}, which is exact but slower. On the fast path, {fault}"
    return replace(path, note=note)
