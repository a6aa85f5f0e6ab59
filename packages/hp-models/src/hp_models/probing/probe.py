"""An unknown family is checked, not trusted: our loss and gradients against its own eager ones."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import PreTrainedConfig, PreTrainedModel

from hp_models.architecture.families import Family
from hp_models.errors import ModelError, first_line
from hp_models.forward.attention import PACKED
from hp_models.forward.inputs import document_paths
from hp_models.model_with_loss import ExecutionPath, ModelWithLoss
from hp_models.probing.tiny import quietly, random_model, tiny_model

_LENGTHS = (7, 13, 9, 11)
_SHARED = (0, 0, 6, 3)  # with the document before
_TOLERANCE = 1e-3
_DRAWS = "the model has dropout or noise, which each copy draws anew"
_FASTEST_FIRST = (
    ExecutionPath(),
    ExecutionPath("sdpa"),
    ExecutionPath("eager"),
    ExecutionPath(PACKED, False),
    ExecutionPath("sdpa", False),
)

Outcome = dict[str, Tensor]  # each gradient, and each target's loss under "the loss"


def probe(config: PreTrainedConfig, *, trust_remote_code: bool = False) -> ExecutionPath:
    """The fastest way to run this model that gives its own result, found on a small random one."""
    with quietly(), torch.enable_grad():
        try:
            reference = tiny_model(config, trust_remote_code=trust_remote_code)
            small, generator = reference.config, torch.Generator().manual_seed(0)
            vocabulary = Family.of(small).vocab_size
            documents = [
                torch.randint(vocabulary // 2, vocabulary, (n,), generator=generator) for n in _LENGTHS
            ]
            for before, document, count in zip(documents, documents[1:], _SHARED[1:], strict=False):
                document[:count] = before[:count]
            causal = _is_causal(reference, documents[1])
            expected = _plainly(reference, documents)
            drawn = _DRAWS if _draws(reference, documents[1]) else None
        except Exception as error:  # whatever a shrunk config upsets
            return _explained(ExecutionPath("eager", False), first_line(error))
        if not causal:
            raise ModelError(
                f"{config.model_type} lets a token see later ones, so it cannot learn to predict them.\n"
                "Name a decoder."
            )
        del reference
        faults: list[str] = []
        for method in _FASTEST_FIRST:
            try:
                stage = ModelWithLoss(random_model(small, method.attention, trust_remote_code), method)
                fault, unshared = _tried(stage, documents, expected)
                method = replace(method, unshared=(drawn or unshared) if method.packed else None)
            except Exception as error:  # a model that does not take this method may fail in any way
                fault = first_line(error)
            if fault is None:
                return _explained(method, faults[0]) if faults else method
            faults.append(fault)
        return _explained(ExecutionPath("eager", False), faults[0])


def _is_causal(model: PreTrainedModel, document: Tensor) -> bool:
    changed = torch.cat([document[:-1], document[-1:] - 1])
    with torch.no_grad():
        a, b = (model(input_ids=ids[None], use_cache=False).logits[0, :-1] for ids in (document, changed))
    return not (a - b).norm() > 1e-4 * a.norm()


def _draws(model: PreTrainedModel, document: Tensor) -> bool:
    with torch.no_grad(), torch.random.fork_rng(devices=[]):
        before = torch.get_rng_state()
        model.train()(input_ids=document[None], use_cache=False)
        return not torch.equal(before, torch.get_rng_state())


def _tried(stage: ModelWithLoss, documents: list[Tensor], expected: Outcome) -> tuple[str | None, str | None]:
    """What is wrong with a method, and what is wrong with it only where documents share rows."""
    unshared = None
    if stage.method.packed:
        try:
            fault = _difference(_staged(stage, documents, _SHARED), expected)
        except Exception as error:  # a model that counts its own positions may fail in any way
            fault = first_line(error)
        if fault is None:
            return None, None
        unshared = f"with shared rows, {fault}"
    return _difference(_staged(stage, documents, [0] * len(documents)), expected), unshared


def _plainly(model: PreTrainedModel, documents: list[Tensor]) -> Outcome:
    logits = [model(input_ids=ids[None], use_cache=False).logits[0, :-1] for ids in documents]
    losses = F.cross_entropy(torch.cat(logits), torch.cat([ids[1:] for ids in documents]), reduction="none")
    return _outcome(model, losses.sum(), losses.detach())


def _staged(stage: ModelWithLoss, documents: list[Tensor], counts: Sequence[int]) -> Outcome:
    results, pairs = [], list(zip(documents, counts, strict=True))
    for group in [pairs] if stage.method.packed else [[pair] for pair in pairs]:
        own, shared = [ids[count:] for ids, count in group], torch.tensor([count for _, count in group])
        positions = torch.cat([torch.arange(count, len(ids)) for ids, count in group])
        bounds = torch.tensor([0, *accumulate(map(len, own))])
        rows = torch.cat([path[:-1] for path in document_paths(bounds, shared)])
        targets = torch.cat([ids[1:] for ids, _ in group])
        tensors = (torch.cat(own), positions, bounds, rows, targets, torch.ones(len(targets)))
        results.append(stage(stage.prepare(*tensors, shared=shared)))
    total = torch.stack([result.total for result in results]).sum()
    return _outcome(stage.model, total, torch.cat([result.per_row for result in results]))


def _outcome(model: PreTrainedModel, total: Tensor, losses: Tensor) -> Outcome:
    trainable = {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
    gradients = torch.autograd.grad(
        total, list(trainable.values()), allow_unused=True, materialize_grads=True
    )
    return {"the loss": losses} | {
        f"the gradient of {name}": g for name, g in zip(trainable, gradients, strict=True)
    }


def _difference(found: Outcome, expected: Outcome) -> str | None:
    floor = 1e-4 * torch.stack([tensor.norm() for tensor in list(expected.values())[1:]]).norm()
    for name, tensor in expected.items():
        error = float((found[name] - tensor).norm() / (tensor.norm() + floor))
        if not error < _TOLERANCE:
            return f"{name} is off by {error:.1e} in a small copy"
    return None


def _explained(method: ExecutionPath, fault: str) -> ExecutionPath:
    slower = [] if method.packed else [f"one document at a time, with its own {method.attention} attention"]
    slower += [] if method.chunked_head else ["with its full logits"]
    return replace(
        method,
        note=f"this model runs {' and '.join(slower)}, which is exact but slower. On the fast path, {fault}",
    )
