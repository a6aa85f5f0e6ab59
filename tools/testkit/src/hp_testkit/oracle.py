"""The plain way to train: transformers on one process, one document at a time. It imports nothing of hp."""

import json
import random
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from types import MappingProxyType
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText, PreTrainedModel

from hp_testkit.tiny import tiny_tokenizer

Chat = list[dict[str, Any]]
Tensors = Mapping[str, torch.Tensor]


class Document(NamedTuple):
    ids: torch.Tensor
    weights: torch.Tensor  # of predicting each
    media: Tensors = MappingProxyType({})  # the model's further arguments


@dataclass(frozen=True)
class Trained:
    losses: list[float]
    norms: list[float]
    weights: Tensors


def make_chats(count: int, seed: int = 0) -> list[Chat]:
    """Of unequal lengths, with one or two exchanges each."""
    rng = random.Random(seed)
    return [
        [
            {"role": role, "content": "".join(rng.choices("abcdefgh", k=rng.randint(1, 24)))}
            for role in ("user", "assistant") * rng.randint(1, 2)
        ]
        for _ in range(count)
    ]


def write_chats(file: Path, chats: Sequence[Chat]) -> Path:
    file.write_text("".join(json.dumps({"messages": chat}) + "\n" for chat in chats))
    return file


def as_documents(chats: Sequence[Chat]) -> list[Document]:
    """ChatML, written out by hand."""
    tokenizer, documents = tiny_tokenizer(), []
    for chat in chats:
        ids, weights = [], []
        for turn in chat:
            learned = turn.get("weight", 1.0) if turn["role"] == "assistant" else 0.0
            pieces = {
                f"<|im_start|>{turn['role']}\n": 0.0,
                f"{turn['content']}<|im_end|>": learned,
                "\n": 0.0,
            }
            for text, weight in pieces.items():
                piece = tokenizer.encode(text, add_special_tokens=False)
                ids, weights = ids + piece, weights + [weight] * len(piece)
        documents.append(Document(torch.tensor(ids), torch.tensor(weights)))
    return documents


def load(folder: Path) -> PreTrainedModel:
    sees = "vision_config" in json.loads((folder / "config.json").read_text())
    model, info = (AutoModelForImageTextToText if sees else AutoModelForCausalLM).from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager", use_kernels=False, output_loading_info=True
    )
    assert not any(info.values()), info
    return model


def mean_loss(model: torch.nn.Module, documents: Sequence[Document]) -> torch.Tensor:
    sums = []
    for ids, weights, media in documents:
        logits = model(input_ids=ids[None], **media).logits[0, :-1].to(weights.dtype)
        sums.append(F.cross_entropy(logits, ids[1:], reduction="none") @ weights[1:])
    return sum(sums) / sum(document.weights.sum() for document in documents)


def train_plainly(
    model: torch.nn.Module,
    steps: Sequence[Sequence[Document]],
    *,
    loss: Callable[[torch.nn.Module, Sequence[Document]], torch.Tensor] = mean_loss,
    groups: list[dict[str, Any]] | None = None,
    max_grad_norm: float = 1.0,
    **adamw: Any,
) -> Trained:
    trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer, losses, norms = torch.optim.AdamW(groups or trainable, **{"weight_decay": 0.0} | adamw), [], []
    model.train()
    for documents in steps:
        for parameter in trainable:
            parameter.grad = torch.zeros_like(parameter)
        value = loss(model, documents)
        value.backward()
        losses.append(value.item())
        norms.append(torch.nn.utils.clip_grad_norm_(trainable, max_grad_norm).item())
        optimizer.step()
    return Trained(losses, norms, weights_of(model))


def weights_of(model: torch.nn.Module) -> Tensors:
    return {name: parameter.detach().clone() for name, parameter in model.named_parameters()}


def read_metrics(run: Path) -> list[dict[str, Any]]:
    return [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]


def read_run(run: Path) -> Trained:
    steps = [line for line in read_metrics(run) if line["step"]]
    losses, norms = ([step[f"training/{key}"] for step in steps] for key in ("total_loss", "grad_norm"))
    return Trained(losses, norms, weights_of(load(run / "model")))


def assert_same_training(found: Trained, expected: Trained, start: Tensors) -> None:
    """Losses to 1e-5, gradient norms to 2e-4, and each tensor's update to 1e-3 of its norm."""
    torch.testing.assert_close(found.losses, expected.losses, rtol=0, atol=1e-5)
    torch.testing.assert_close(found.norms, expected.norms, rtol=2e-4, atol=0)
    assert found.weights.keys() == expected.weights.keys()
    for name, weight in expected.weights.items():
        error, update = (found.weights[name] - weight).norm(), (weight - start[name]).norm()
        if "vision" in name and name.endswith("k_proj.bias"):
            # Without RoPE the softmax cancels this bias: its true update is 0, so the queries' is used.
            twin = name.replace("k_proj", "q_proj")
            update = (expected.weights[twin] - start[twin]).norm()
        assert error <= 1e-3 * update, f"{name} is off by {error:.1e}, in an update of {update:.1e}"
