"""Implements hp-data's MediaReader with a model's processor."""

import base64
import binascii
import hashlib
import json
from collections.abc import Mapping, Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any

import fsspec
import torch
from PIL import Image
from torch import Tensor
from transformers.video_utils import VideoMetadata

from hp_data import Attachment, DataError, Medium, Origin, RecordError, as_parts
from hp_data_vlm.decoding import decode_image, decode_video, encode_image
from hp_data_vlm.processor import MediaConfig, folder_of, load_processor

MAX_BYTES, MAX_FETCHED_BYTES = 1 << 31, 1 << 29
_MAX_UNSAMPLED_PIXELS = 100_000_000  # pixels of a video whose every frame the processor would take
_RENDERING_ARGUMENTS = ("tools", "add_generation_prompt")
_TEXT_OUTPUTS = (
    "input_ids",
    "attention_mask",
    "token_type_ids",
    "mm_token_type_ids",
    "text_replacement_offsets",
)


class Media:
    """Reads images and videos for one model, which is a folder or a name on the Hub.

    Pass it as `DataConfig.media`, and its `tokenizer` to `load_dataset`. `MediaReader` describes its methods.
    """

    def __init__(
        self, model: Path | str, config: MediaConfig | None = None, *, trust_remote_code: bool = False
    ) -> None:
        self._config = config = config or MediaConfig()
        self.processor, self.edited_files = load_processor(
            folder_of(model, trust_remote_code), config, trust_remote_code
        )
        processor, self._seen = self.processor, list[str]()
        self.tokenizer = processor.tokenizer
        self.tokenizer.chat_template = processor.chat_template or self.tokenizer.chat_template
        self.placeholders = {"image": str(processor.image_token)}
        if vars(processor).get("video_processor"):
            self.placeholders["video"] = _video_placeholder(processor)
        self._slots = {
            "image": set(processor.image_token_ids) - {None},
            "video": set(processor.video_token_ids) - {None},
        }
        if "image_break_token" in vars(
            processor
        ):  # Pixtral lists the tokens between rows too, which stay text.
            self._slots["image"] = {processor.image_token_id}
        added = {index: token.content for index, token in self.tokenizer.added_tokens_decoder.items()}
        self.feature_tokens = frozenset(self._slots["image"] | self._slots["video"])
        self.control_tokens = {
            index: text
            for index, text in added.items()
            if text in self.placeholders.values() or index in self.feature_tokens
        }
        bos = self.tokenizer.bos_token_id
        self._bos = (
            str(self.tokenizer.bos_token)
            if bos is not None and self.tokenizer("a")["input_ids"][0] == bos
            else ""
        )
        # What an image becomes depends on its size alone.
        self._text_of_size = lru_cache(4096)(lambda size: self._process("image", Image.new("RGB", size))[0])

    def __str__(self) -> str:
        code = b"".join(file.read_bytes() for file in sorted(Path(__file__).parent.glob("*.py")))
        root = self._config.media_root and Path(self._config.media_root).expanduser().absolute()
        return json.dumps([self.settings, repr(self._config), str(root), hashlib.sha256(code).hexdigest()])

    @property
    def settings(self) -> str:
        """The processor's settings as JSON, which change whenever the pixels that the model gets may."""
        parts = (vars(self.processor).get(name) for name in ("image_processor", "video_processor"))
        own = {
            k: v
            for k, v in vars(self.processor).items()
            if isinstance(v, int | float | str) and "path" not in k
        }
        return json.dumps([own, *(part.to_json_string() for part in parts if part)], sort_keys=True)

    def render(self, chat: list[dict[str, Any]], template: str, **options: Any) -> str:
        typed = [
            m | {"content": as_parts(m["content"])} if isinstance(m["content"], str) else m for m in chat
        ]
        # Left to itself, SmolVLM's processor takes another template for video.
        chosen = None if template == self.processor.chat_template else template
        # The processor warns of each variable that the template does not read.
        options = {k: v for k, v in options.items() if k in template or k in _RENDERING_ARGUMENTS}
        settled = {"processor_kwargs": {"return_tensors": None}}
        text = str(
            self.processor.apply_chat_template(
                typed, chat_template=chosen, tokenize=False, **settled, **options
            )
        )
        # Unlike a tokenizer, a processor adds the first token where its template leaves that out.
        return text if text.startswith(self._bos) else self._bos + text

    def describe(self, medium: Medium, origin: Origin) -> tuple[str, Attachment]:
        if medium.kind not in self.placeholders:
            raise RecordError(f"the record has a {medium.kind}, which this model cannot read.\nRemove it.")
        data, path = self._find(medium.value, origin)
        name = path or f"the record's {medium.kind}"
        if medium.kind == "image":
            text = self._text_of_size(decode_image(data, name).size)
        else:
            text = self._process("video", *decode_video(data, name, self._frames))[0]
        tokens = self.tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]
        slots = sum(token in self.feature_tokens for token in tokens)
        if medium.kind == "image" and slots > (self._config.max_image_tokens or slots):
            raise RecordError(
                f"{name} takes {slots} tokens at the least, over data.max_image_tokens.\n"
                f"Raise that to {slots}."
            )
        held = None if path else base64.b64encode(data).decode()
        return text, Attachment(medium.kind, slots, hashlib.sha256(data).hexdigest()[:32], path, held)

    def picture(self, medium: Medium, origin: Origin) -> Image.Image:
        data, path = self._find(medium.value, origin)
        self._seen = self._seen[:-1] if path else self._seen  # Only the token cache needs that list.
        return decode_image(data, path or "the record's image")

    def files_seen(self) -> list[str]:
        seen, self._seen = self._seen, []
        return seen

    def load(self, attachment: Attachment) -> dict[str, Tensor]:
        name = attachment.path or f"a record's {attachment.kind}"
        data = _read(Path(attachment.path)) if attachment.path else base64.b64decode(attachment.data or "")
        if not hashlib.sha256(data).hexdigest().startswith(attachment.digest):
            raise DataError(f"{name} has changed since the run began.\nPut it back.")
        if attachment.kind == "image":
            return self._process("image", decode_image(data, name))[1]
        return self._process("video", *decode_video(data, name, self._frames))[1]

    def model_inputs(self, input_ids: Tensor, attachments: Sequence[Attachment]) -> dict[str, Tensor]:
        inputs = {"input_ids": input_ids[None]} | concatenate_inputs(
            [self.load(one) for one in attachments], one_sample=True
        )
        kinds = torch.zeros_like(input_ids)
        for number, ids in enumerate(self._slots.values(), 1):
            kinds[torch.isin(input_ids, torch.tensor(list(ids), dtype=input_ids.dtype))] = number
        names = set(self.processor.model_input_names)
        if "token_type_ids" in names:
            inputs["token_type_ids"] = kinds[None]
        # Other processors name this too, and their models do not take it.
        if "mm_token_type_ids" in names and names & {"image_grid_thw", "image_position_ids"}:
            inputs["mm_token_type_ids"] = kinds[None]
        return inputs

    def _process(
        self, kind: str, pixels: Any, metadata: VideoMetadata | None = None
    ) -> tuple[str, dict[str, Tensor]]:
        """Return the text that the processor puts in the placeholder's place, and its tensors."""
        given: dict[str, Any] = {"images": [[pixels]]}
        if kind == "video":
            given = {"videos": [[pixels]], "video_metadata": [metadata], "do_sample_frames": False}
            given |= {"input_data_format": "channels_last", "return_tensors": "pt"}
        try:
            out = self.processor(
                text=[self.placeholders[kind]], return_text_replacement_offsets=True, **given
            )
        except (ValueError, RuntimeError) as error:
            raise RecordError(
                f"the processor refuses the {kind}: {error}\nReplace it, or change data.processor."
            ) from None
        tensors = {key: _as_tensor(value) for key, value in out.items() if key not in _TEXT_OUTPUTS}
        return out["text_replacement_offsets"][0][0]["replacement"], tensors

    def _frames(self, metadata: VideoMetadata) -> Sequence[int]:
        """Return the indices of the frames that the processor samples from a video."""
        own, total = self.processor.video_processor, metadata.total_num_frames
        # SmolVLM's processor samples in a chat, by its rate, although its flag is off.
        samples = own.do_sample_frames or own.fps or own.num_frames
        if not samples and total * (metadata.width or 0) * (metadata.height or 0) > _MAX_UNSAMPLED_PIXELS:
            raise RecordError(
                f"the model's processor would take all {total} frames of the video.\nSet data.video_frames."
            )
        if not samples or (not own.fps and total <= (own.num_frames or 0)):
            return range(total)
        return list(own.sample_frames(metadata, num_frames=own.num_frames, fps=own.fps))

    def _find(self, value: Any, origin: Origin) -> tuple[bytes, str | None]:
        """Return a medium's bytes, and its path if it is a local file."""
        if isinstance(value, dict):
            value = next(filter(None, map(value.get, ("bytes", "url", "path"))), None)
        if isinstance(value, Image.Image):
            value = encode_image(value)
        if isinstance(value, bytes):
            return value, None
        if not isinstance(value, str):
            raise RecordError("a medium is no path, URL or bytes.\nGive one of these.")
        if value.startswith("data:"):
            try:
                return base64.b64decode(value.partition("base64,")[2]), None
            except binascii.Error as error:
                raise RecordError(f"a data URI is not valid base64 ({error}).\nEncode it again.") from None
        value = value.removeprefix("file://")
        if "://" in value:
            return self._fetch(value), None
        if self._config.media_root is None and "://" in origin.file and not Path(value).is_absolute():
            raise RecordError(f"{value} is relative, and the data has no folder here.\nSet data.media_root.")
        root = Path(self._config.media_root).expanduser() if self._config.media_root else origin.folder
        path = (root / value).absolute()
        if not path.exists() and "\\" in value:
            path = (root / value.replace("\\", "/")).absolute()
        self._seen.append(str(path))
        return _read(path), str(path)

    def _fetch(self, url: str) -> bytes:
        shown = url.partition("?")[0].rpartition("@")[2]
        if not self._config.fetch_urls or not url.startswith(("http://", "https://")):
            raise RecordError(
                f"{shown} is a URL.\nTo let records have http(s) addresses fetched, set data.fetch_urls=true."
            )
        content = bytearray()
        try:
            with fsspec.open(url, block_size=0, client_kwargs={"trust_env": True}) as file:
                stated = file.size or 0
                while max(stated, len(content)) <= MAX_FETCHED_BYTES and (block := file.read(1 << 20)):
                    content += block
        except Exception as error:  # the network's or the server's
            raise RecordError(
                f"{shown} cannot be fetched ({type(error).__name__}).\nCheck the address."
            ) from None
        if max(stated, len(content)) > MAX_FETCHED_BYTES:
            raise RecordError(
                f"{shown} is over the limit of {MAX_FETCHED_BYTES:,} bytes for a download.\n"
                "Download it yourself, and give its path."
            )
        return bytes(content)


def _video_placeholder(processor: Any) -> str:
    """Return the text that a video replaces. In Qwen3-VL that includes the tokens around its own."""
    token, own = str(processor.video_token), vars(processor)
    wrapped = f"{own.get('vision_start_token', '')}{token}{own.get('vision_end_token', '')}"
    (replaced,), _ = processor.get_text_with_replacements([wrapped], videos_replacements=["-"])
    return wrapped if replaced == "-" else token


def _read(path: Path) -> bytes:
    try:
        if not path.is_file():
            raise RecordError(f"{str(path)[:300]}: no such file.\nCorrect the path, or set data.media_root.")
        if path.stat().st_size > MAX_BYTES:
            raise RecordError(f"{path} is over the limit of {MAX_BYTES:,} bytes.\nShorten it.")
        return path.read_bytes()
    except OSError as error:
        raise RecordError(f"{str(path)[:300]} cannot be read ({error.strerror}).\nCheck the path.") from None


def _as_tensor(value: Any) -> Tensor:
    if isinstance(value, list) and not isinstance(value[0], int | float):
        return torch.stack([_as_tensor(item) for item in value])
    return torch.as_tensor(value)


def concatenate_inputs(parts: Sequence[Mapping[str, Tensor]], *, one_sample: bool) -> dict[str, Tensor]:
    """Concatenate the parts key by key.

    Most families list media along dimension 0. SmolVLM has [samples, tiles, ...], so the media of
    `one_sample` go along dimension 1.
    """
    tiled = any("pixel_attention_mask" in part and "spatial_shapes" not in part for part in parts)
    keys = dict.fromkeys(key for part in parts for key in part)
    return {
        key: padded_cat([part[key] for part in parts if key in part], int(tiled and one_sample))
        for key in keys
    }


def padded_cat(tensors: Sequence[Tensor], dim: int, value: float = 0) -> Tensor:
    """Concatenate along `dim`, after padding every other dimension to the largest size."""
    most = [max(sizes) for sizes in zip(*(tensor.shape for tensor in tensors), strict=True)]
    padded = []
    for tensor in tensors:
        missing = [0 if d == dim else most[d] - size for d, size in enumerate(tensor.shape)]
        padded.append(
            torch.nn.functional.pad(tensor, [n for count in missing[::-1] for n in (0, count)], value=value)
        )
    return torch.cat(padded, dim)
