"""Images and video in a micro-batch: the tower's features, put in their tokens' places through hooks."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from hp_mesh import Axis
from hp_models.architecture.build import name_of
from hp_models.architecture.families import VISION
from hp_parallel import ContextCut

Send = Callable[[Tensor], Tensor]  # from the host to the device


@dataclass(frozen=True)
class MediumInput:
    """A micro-batch's media are listed in the order of their tokens, a shared one once."""

    document: int
    slots: int  # how many of the document's media tokens are this one's
    tensors: Mapping[str, Tensor]  # what the processor gives for it alone


@dataclass(frozen=True)
class Placed:
    """Those media that have tokens on this rank."""

    tensors: list[Mapping[str, Tensor]]
    slots: int  # of all of those
    features: Tensor  # [n] which of their features lie here
    rows: Tensor  # [n] and where
    tp: Axis
    alone: bool  # whether no other rank waits for this one's gradients


class Vision:
    """For a model of a family in VISION."""

    def __init__(self, model: PreTrainedModel, layers: Sequence[str]) -> None:
        config, decoder = model.config, model.get_decoder()
        self._family = VISION[config.model_type]
        self._ids = {kind: getattr(config, f"{kind}_token_id", None) or -1 for kind in ("image", "video")}
        self._embedding = name_of(model, model.get_input_embeddings())
        self.parts = [name_of(model, part) for part in model.base_model.children() if part is not decoder]
        # Qwen3-VL adds further features after each of its first layers.
        self.deep_layers = list(layers[: len(vars(config.vision_config).get("deepstack_visual_indexes", ()))])

    def places(self, input_ids: Tensor, bounds: Tensor, media: Sequence[MediumInput]) -> list[Tensor]:
        """Each medium's tokens in the whole micro-batch."""
        is_slot, found = (input_ids == self._ids["image"]) | (input_ids == self._ids["video"]), []
        for document in dict.fromkeys(medium.document for medium in media):
            start, end = bounds[document : document + 2].tolist()
            own, counts = (
                is_slot[start:end].nonzero()[:, 0] + start,
                [m.slots for m in media if m.document == document],
            )
            if len(own) != sum(counts):
                raise ValueError(f"a document has {len(own)} media tokens, and its media need {sum(counts)}")
            found += own.split(counts)
        return found

    def two_way(self, places: Sequence[Tensor]) -> list[tuple[int, int]]:
        """The runs of tokens that see each other whole."""
        return [(int(own[0]), int(own[-1]) + 1) for own in places] if self._family.two_way else []

    def positions(
        self,
        model: Any,
        input_ids: Tensor,
        positions: Tensor,
        paths: Sequence[Tensor],
        media: Sequence[MediumInput],
        places: Sequence[Tensor],
    ) -> Tensor:
        """[3, tokens] for a family with time, height and width, counted in each document; else as given."""
        if not (self._family.three_axes and media):
            return positions
        positions, firsts = positions.repeat(3, 1), torch.stack([rows[0] for rows in places])
        for path in paths:
            if own := [media[index].tensors for index in torch.isin(firsts, path).nonzero()[:, 0].tolist()]:
                keys = ("image_grid_thw", "video_grid_thw", "second_per_grid_ts")
                grids = {
                    key: torch.cat(found) for key in keys if (found := [t[key] for t in own if key in t])
                }
                ids = input_ids[None, path]
                kinds = (ids == self._ids["image"]) + 2 * (ids == self._ids["video"])
                counted = model.base_model.get_rope_index(ids, mm_token_type_ids=kinds, **grids)[0]
                positions[:, path] = counted[:, 0]
        return positions

    def place(
        self,
        media: Sequence[MediumInput],
        places: Sequence[Tensor],
        cut: ContextCut,
        tp: Axis,
        sent: Send,
        *,
        alone: bool,
    ) -> Placed:
        here = [index for index, own in enumerate(places) if len(cut.rows(own)[0])]
        whole = torch.cat([torch.zeros(0, dtype=torch.long), *(places[index] for index in here)])
        tensors: list[Mapping[str, Tensor]] = [
            {k: sent(t) for k, t in media[index].tensors.items()} for index in here
        ]
        features, rows = cut.rows(whole)
        return Placed(tensors, len(whole), sent(features), sent(rows), tp, alone)

    def inject(self, model: Any, placed: Placed, tokens: int, hooks: ExitStack) -> None:
        """The tower runs when a module that this stage holds first needs it."""
        features = cache(partial(self._features, model, placed))

        def embedded(_: nn.Module, __: Any, out: Tensor) -> Tensor:
            if placed.tensors:
                out = out.index_copy(1, placed.rows, features()[0][None].to(out.dtype))
            return self._with_every_gradient(model, out, placed)

        def deepened(depth: int, _: nn.Module, __: Any, out: Tensor) -> Tensor:
            if placed.tensors:
                added = out.new_zeros(tokens, out.shape[-1]).index_copy(
                    0, placed.rows, features()[depth].to(out.dtype)
                )
                out = out + (added if out.shape[1] == tokens else added.chunk(placed.tp.size)[placed.tp.rank])
            return self._with_every_gradient(model, out, placed)

        for depth, name in enumerate((self._embedding, *self.deep_layers)):
            # Another stage's stand-in has no parameters.
            if next((module := model.get_submodule(name)).parameters(), None) is not None:
                hooks.enter_context(
                    module.register_forward_hook(partial(deepened, depth) if depth else embedded)
                )

    def _features(self, model: Any, placed: Placed) -> list[Tensor]:
        """[own slots, width] for the embedding, then for each deep layer."""
        found = []
        for tensors in placed.tensors:
            video = "pixel_values_videos" in tensors
            encode = model.base_model.get_video_features if video else model.base_model.get_image_features
            taken = inspect.signature(encode).parameters
            out = encode(**{key: tensor for key, tensor in tensors.items() if key in taken}, return_dict=True)
            depths = (out.pooler_output, *(out.deepstack_features if self.deep_layers else ()))
            # By family and version, each is one tensor or one for each picture.
            found.append([d.flatten(0, -2) if isinstance(d, Tensor) else torch.cat(d) for d in depths])
        joined = [torch.cat(depth) for depth in zip(*found, strict=True)]
        if len(joined[0]) != placed.slots:
            raise ValueError(
                f"the tower gives {len(joined[0])} features for {placed.slots} tokens; the processor's "
                "settings do not fit it"
            )
        return [depth.index_select(0, placed.features) for depth in joined]

    def _with_every_gradient(self, model: Any, hidden: Tensor, placed: Placed) -> Tensor:
        """A rank without media must reach the same collectives in its backward as one with."""
        if placed.alone or not torch.is_grad_enabled():
            return hidden
        learning = [
            p for name in self.parts for p in model.get_submodule(name).parameters() if p.requires_grad
        ]
        return (
            hidden + torch.stack([p.flatten()[:0].sum() for p in learning]).sum().to(hidden.dtype)
            if learning
            else hidden
        )
