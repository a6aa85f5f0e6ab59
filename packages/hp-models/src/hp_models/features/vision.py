"""Images and video in a micro-batch. Hooks put the vision tower's features in their tokens' slots."""

import inspect
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cache, partial, wraps
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from hp_mesh import Axis, to_device
from hp_models.architecture.families import VISION
from hp_models.architecture.modules import name_of
from hp_models.features.tower import attends_in_windows, describes_shapes, shapes_on_host, without_tile_search
from hp_models.features.tower_cache import TowerCache, with_method
from hp_parallel import ContextCut


@dataclass(frozen=True)
class MediumInput:
    """One image or video. A micro-batch lists them in the order of their tokens, and a shared one once."""

    document: int
    slots: int  # how many of the document's media tokens are this one's
    tensors: Mapping[str, Tensor]  # what the processor gives for it alone
    key: Hashable = None  # equal only for media with equal tensors; with None, its features are never kept


@dataclass(frozen=True)
class LocalMedia:
    """The images and videos that have tokens on this rank.

    Attributes:
        tensors: What the processor gives for each. Those that describe shapes are on the host.
        keys: Their `MediumInput.key`s.
        slots: The number of tokens that they have on all ranks together.
        features: Which of their features belong on this rank, [n].
        rows: The local tokens that those features replace, [n].
        alone: Whether no other rank waits for this one's gradients.
    """

    tensors: list[Mapping[str, Tensor]]
    keys: list[Hashable]
    slots: int
    features: Tensor
    rows: Tensor
    tp: Axis
    alone: bool


class Vision:
    """Runs the vision tower of a model whose family is in `VISION`.

    Attributes:
        parts: The names of the modules beside the decoder, which are the tower and its projector.
        deep_layers: The names of the decoder layers after which Qwen3-VL adds further features.
        cache: The results of a frozen tower, after `keep_results`.
        sampled: Those that a copy of the model got when it last sampled, which the update takes first. A copy
            may round otherwise, so they stay apart, and no bit depends on what earlier steps have left.
    """

    def __init__(self, model: PreTrainedModel, layers: Sequence[str]) -> None:
        config, decoder = model.config, model.get_decoder()
        self._family = VISION[config.model_type]
        self._ids = {kind: getattr(config, f"{kind}_token_id", None) or -1 for kind in ("image", "video")}
        self._embedding = name_of(model, model.get_input_embeddings())
        self.parts = [name_of(model, part) for part in model.base_model.children() if part is not decoder]
        self._windowed = any(attends_in_windows(model.get_submodule(name)) for name in self.parts)
        tower = config.vision_config.to_dict() if config.vision_config else {}
        self.needs_packing = self._family.needs_packing
        self.two_way_only_in_windows = self._family.only_in_windows
        asked = vars(config.text_config).get("use_bidirectional_attention") == "vision"
        self._two_way = self._family.two_way and (asked or not self._family.only_in_windows)
        self.has_dropout = any("drop" in key and value for key, value in tower.items())
        self.deep_layers = list(layers[: len(tower.get("deepstack_visual_indexes", ()))])
        self.cache: TowerCache | None = None
        self.sampled: TowerCache | None = None
        self._projector_trains = False

    def keep_results(self, model: PreTrainedModel, room: int, for_a_step: int = 0) -> None:
        """Keep up to `room` bytes of the tower's results on the host, if they cannot change."""
        if (room or for_a_step) and not (self.has_dropout or _trainable([model.get_encoder("image")])):
            self.cache, self.sampled = TowerCache(room, for_a_step), TowerCache(0, for_a_step)
            self.sampled.hits = self.cache.hits
            self._projector_trains = bool(_trainable(map(model.get_submodule, self.parts)))

    def find_slots(self, input_ids: Tensor, cu_seqlens: Tensor, media: Sequence[MediumInput]) -> list[Tensor]:
        """Return the indices of each medium's tokens in the whole micro-batch."""
        is_slot, found = (input_ids == self._ids["image"]) | (input_ids == self._ids["video"]), []
        for document in dict.fromkeys(medium.document for medium in media):
            start, end = cu_seqlens[document : document + 2].tolist()
            own = is_slot[start:end].nonzero()[:, 0] + start
            counts = [medium.slots for medium in media if medium.document == document]
            if len(own) != sum(counts):
                raise ValueError(f"a document has {len(own)} media tokens, and its media need {sum(counts)}")
            found += own.split(counts)
        return found

    def bidirectional_spans(self, slots: Sequence[Tensor]) -> list[tuple[int, int]]:
        """Return the start and end of each span whose tokens all attend to each other."""
        spans = []
        for own in slots if self._two_way else ():
            # Text stands between a video's frames, and each frame is a span.
            runs = own.tensor_split((own.diff() > 1).nonzero()[:, 0] + 1)
            spans += [(int(run[0]), int(run[-1]) + 1) for run in runs]
        return spans

    def position_ids(
        self,
        model: Any,
        input_ids: Tensor,
        positions: Tensor,
        paths: Sequence[Tensor],
        media: Sequence[MediumInput],
        slots: Sequence[Tensor],
    ) -> Tensor:
        """Return [3, tokens] positions in a family that counts time, height and width, else `positions`."""
        if not (self._family.three_axes and media):
            return positions
        positions, firsts = positions.repeat(3, 1), torch.stack([rows[0] for rows in slots])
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

    def local_media(
        self,
        media: Sequence[MediumInput],
        slots: Sequence[Tensor],
        sharder: ContextCut,
        tp: Axis,
        to_device: Callable[[Tensor], Tensor],
        *,
        alone: bool,
    ) -> LocalMedia:
        """Return the media that have tokens on this rank, with their pixels on the device."""
        here = [index for index, own in enumerate(slots) if len(sharder.rows(own)[0])]
        whole = torch.cat([torch.zeros(0, dtype=torch.long), *(slots[index] for index in here)])
        tensors = [_uploaded(media[index].tensors, to_device) for index in here]
        features, rows = sharder.rows(whole)
        keys = [media[index].key for index in here]
        return LocalMedia(tensors, keys, len(whole), to_device(features), to_device(rows), tp, alone)

    def inject(self, model: Any, local: LocalMedia, tokens: int, hooks: ExitStack) -> None:
        """Hook the features in, until `hooks` closes. The tower runs when this rank first needs them."""
        features = cache(partial(self._features, model, local))

        def after_embedding(_: nn.Module, __: Any, out: Tensor) -> Tensor:
            if local.tensors:
                out = out.index_copy(1, local.rows, features()[0][None].to(out.dtype))
            return self._with_every_gradient(model, out, local)

        def after_layer(depth: int, _: nn.Module, __: Any, out: Tensor) -> Tensor:
            if local.tensors:
                own = features()[depth].to(out.dtype)
                added = out.new_zeros(tokens, out.shape[-1]).index_copy(0, local.rows, own)
                out = out + (added if out.shape[1] == tokens else added.chunk(local.tp.size)[local.tp.rank])
            return self._with_every_gradient(model, out, local)

        for depth, name in enumerate((self._embedding, *self.deep_layers)):
            # The stand-in for a module of another pipeline stage has no parameters.
            if next((module := model.get_submodule(name)).parameters(), None) is not None:
                hook = partial(after_layer, depth) if depth else after_embedding
                hooks.enter_context(module.register_forward_hook(hook))

    @contextmanager
    def sampling_on(self, copy: Any, media: Sequence[MediumInput]) -> Iterator[None]:
        """Give a whole copy's own forward the features of a prompt's media, by way of `sampled`."""
        found, upload = defaultdict[str, list[Any]](list), partial(to_device, device=copy.device)
        for medium in media:
            tensors = _uploaded(medium.tensors, upload)
            found[_encoder_of(tensors)].append(
                self._through(self.sampled, copy, tensors, medium.key, copy.device)
            )
        with ExitStack() as stack:
            for name, each in found.items():
                # `generate` reads the method's signature.
                answer = wraps(getattr(copy.base_model, name))(partial(_joined, each))
                stack.enter_context(with_method(copy.base_model, name, answer))
            yield

    def _features(self, model: Any, local: LocalMedia) -> list[Tensor]:
        """Return the features, [local slots, width], for the embedding and then for each deep layer."""
        found = []
        for tensors, key in zip(local.tensors, local.keys, strict=True):
            kept = self.sampled if self.sampled and self.sampled.holds(key) else self.cache
            out = self._through(kept, model, tensors, key, local.rows.device)
            depths = (out.pooler_output, *(out.deepstack_features if self.deep_layers else ()))
            found.append([d.flatten(0, -2) if isinstance(d, Tensor) else torch.cat(d) for d in depths])
        joined = [torch.cat(depth) for depth in zip(*found, strict=True)]
        if len(joined[0]) != local.slots:
            raise ValueError(
                f"the tower gives {len(joined[0])} features for {local.slots} tokens; the processor's "
                "settings do not fit it"
            )
        return [depth.index_select(0, local.features) for depth in joined]

    def _through(
        self,
        kept: TowerCache | None,
        model: Any,
        tensors: Mapping[str, Tensor],
        key: Hashable,
        device: torch.device,
    ) -> Any:
        encode = partial(self._encode, model, tensors, device)
        if kept is None or key is None:
            return encode()
        if not self._projector_trains:
            return kept.result(key, encode)
        with kept.answering_for(model.get_encoder("image"), key):
            return encode()

    def _encode(self, model: Any, tensors: Mapping[str, Tensor], device: torch.device) -> Any:
        """Return the family's own output for one medium, with only its features.

        Depending on the family and version, those of a depth are one tensor, or one for each image.
        """
        encode = getattr(model.base_model, _encoder_of(tensors))
        accepted = inspect.signature(encode).parameters
        given = {key: tensor for key, tensor in tensors.items() if key in accepted}
        windowed = model.config.vision_config if self._windowed else None
        with shapes_on_host(device, windowed), ExitStack() as hooks:
            if self._family.drops_blank_tiles:
                given = without_tile_search(model.base_model.vision_model, given, hooks)
            out = encode(**given, return_dict=True)
        return type(out)(
            **{name: out[name] for name in ("pooler_output", "deepstack_features") if name in out}
        )

    def _with_every_gradient(self, model: Any, hidden: Tensor, local: LocalMedia) -> Tensor:
        """Tie every weight of the tower into the graph, so that all ranks reach the same collectives."""
        if local.alone or not torch.is_grad_enabled():
            return hidden
        if not (trainable := _trainable(map(model.get_submodule, self.parts))):
            return hidden
        return hidden + torch.stack([p.flatten()[:0].sum() for p in trainable]).sum().to(hidden.dtype)


def _encoder_of(tensors: Mapping[str, Tensor]) -> str:
    return "get_video_features" if "pixel_values_videos" in tensors else "get_image_features"


def _uploaded(tensors: Mapping[str, Tensor], upload: Callable[[Tensor], Tensor]) -> Mapping[str, Tensor]:
    return {name: one if describes_shapes(one) else upload(one) for name, one in tensors.items()}


def _joined(outputs: Sequence[Any], *_: Any, **__: Any) -> Any:
    """Return what the family would give for several media at once, from its outputs for each."""

    def join(parts: Sequence[Any]) -> Any:
        return torch.cat(list(parts)) if isinstance(parts[0], Tensor) else tuple(chain.from_iterable(parts))

    fields = {"pooler_output": join([one.pooler_output for one in outputs])}
    if "deepstack_features" in outputs[0]:
        fields["deepstack_features"] = list(
            map(join, zip(*(one.deepstack_features for one in outputs), strict=True))
        )
    return type(outputs[0])(**fields)


def _trainable(modules: Iterable[nn.Module]) -> list[nn.Parameter]:
    return [parameter for module in modules for parameter in module.parameters() if parameter.requires_grad]
