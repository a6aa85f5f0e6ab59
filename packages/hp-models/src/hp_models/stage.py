"""From a micro-batch's tensors to its loss sum."""

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import PreTrainedModel

from hp_losses import TokenLoss, chunked_cross_entropy
from hp_models.attention import PACKED, Documents
from hp_models.build import decoder_blocks
from hp_models.families import Family
from hp_parallel import document_ranges


@dataclass(frozen=True)
class Method:
    """How a model is run. The defaults are the fast path; `probe` says which is exact for a model."""

    attention: str = PACKED  # else one of transformers' own, which needs one document in each call
    chunked_head: bool = True
    note: str | None = None  # why this is not the fast path


class Stage(nn.Module):
    """`model` must have been built with `method.attention`."""

    def __init__(self, model: PreTrainedModel, method: Method) -> None:
        super().__init__()
        self.model, self.method, self.family = model, method, Family.of(model.config)

    @property
    def blocks(self) -> list[nn.Module]:
        """The decoder layers: the units to shard and to recompute."""
        return list(decoder_blocks(self.model).values())

    @property
    def alone_above(self) -> int | None:
        """A longer document must have a micro-batch to itself."""
        return self.family.rope_changes_above if self.method.attention == PACKED else 0

    def forward(
        self,
        input_ids: Tensor,
        positions: Tensor,
        bounds: Tensor,
        loss_positions: Tensor,
        targets: Tensor,
        weights: Tensor,
    ) -> TokenLoss:
        """`input_ids`, `positions`: [tokens]. `bounds`: [documents + 1], on the host. Others: [targets]."""
        inputs = self._inputs(input_ids, positions, bounds)
        if not self.method.chunked_head:
            logits = self.model(**inputs).logits[0, loss_positions]
            losses = F.cross_entropy(logits.float(), targets, reduction="none")
            return TokenLoss(losses.dot(weights), losses.detach())
        head = self.model.get_output_embeddings()
        if type(head) is not nn.Linear:
            raise NotImplementedError("the output head is not one linear layer")
        reached: list[Tensor] = []

        def divert(_: nn.Module, arguments: tuple[Tensor, ...]) -> Tensor:
            # Whatever the family does before its head has been done; the head itself gets no rows.
            reached.append(arguments[0])
            return arguments[0][..., :0, :]

        with head.register_forward_pre_hook(divert):
            self.model(**inputs)
        (hidden,) = reached
        return chunked_cross_entropy(
            hidden.squeeze(0).index_select(0, loss_positions),
            head.weight,
            targets,
            weights,
            bias=head.bias,
            scale=self.family.logit_scale,
            softcap=self.family.logit_softcap,
        )

    def _inputs(self, input_ids: Tensor, positions: Tensor, bounds: Tensor) -> dict[str, Any]:
        inputs = {"input_ids": input_ids[None], "use_cache": False}
        if self.method.attention != PACKED:
            if len(bounds) != 2:
                raise ValueError(f"{self.method.attention} attention takes one document at a time")
            return inputs
        chunk = self.family.attention_chunk
        documents = Documents(
            document_ranges(bounds), document_ranges(bounds, chunk=chunk) if chunk else None
        )
        # Given a mask, transformers does not read the positions back from the device to look for documents.
        mask = torch.ones_like(input_ids, dtype=torch.bool)[None]
        return inputs | {"position_ids": positions[None], "attention_mask": mask, "hp_documents": documents}
