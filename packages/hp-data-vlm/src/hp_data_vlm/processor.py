"""Loads a processor with the user's settings, from edited files, so that an export behaves the same."""

import json
import math
import shutil
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from huggingface_hub import hf_hub_download
from transformers import AutoProcessor

from hp_data import DataError

_OWN_FILES = {
    "image_processor": "preprocessor_config.json",
    "video_processor": "video_preprocessor_config.json",
}
_JOINT_FILE = "processor_config.json"
_GEMMA_4_SIZES = (70, 140, 280, 560, 1120)  # Its processor takes no other numbers of tokens.
_SMALL = 1 << 26  # every file of a model but its weights is smaller

Files = dict[str, dict[str, Any]]


@dataclass(frozen=True, kw_only=True)
class MediaConfig:
    """The settings for reading images and video. They are the `data.*` keys of the same name."""

    media_root: str | None = None  # None: the data file's folder
    # These are the image processor's settings. Those for video go under the key `video_processor`.
    processor: Mapping[str, Any] = field(default_factory=dict)
    max_image_tokens: int | None = None
    video_frames: int | None = None  # None: as the processor samples them
    fetch_urls: bool = False


def load_processor(folder: Path, config: MediaConfig, trust_remote_code: bool) -> tuple[Any, Files]:
    """Return the processor, and the whole content of each file that differs from the model's."""
    processor = _load(folder, {}, trust_remote_code)
    given = dict(config.processor)
    changes = {part: dict(given.pop(part, None) or {}) for part in _OWN_FILES}
    changes["image_processor"] |= given
    if config.video_frames and vars(processor).get("video_processor"):
        changes["video_processor"]["num_frames"] = config.video_frames
    changes["video_processor"] = _sampling(vars(processor).get("video_processor"), changes["video_processor"])
    for part, settings in changes.items():
        _check_keys(processor, part, settings)
    if files := _edited(folder, processor, changes):
        processor = _load(folder, files, trust_remote_code)
    if config.max_image_tokens and (limit := _token_limit_settings(processor, config.max_image_tokens)):
        changes["image_processor"] |= limit
        files = _edited(folder, processor, changes)
        processor = _load(folder, files, trust_remote_code)
    return processor, files


def folder_of(model: Path | str, trust_remote_code: bool) -> Path:
    """Return a local folder with the model's processor, downloading its files if `model` is a name."""
    if Path(model).expanduser().is_dir():
        return Path(model).expanduser()
    try:
        # Unlike `snapshot_download`, this needs no listing of the files, which a mirror may not have.
        AutoProcessor.from_pretrained(str(model), trust_remote_code=trust_remote_code)
        return Path(hf_hub_download(str(model), "config.json")).parent
    except Exception as error:  # the Hub, the network and each family's classes raise their own
        raise DataError(
            f"{model} is not a folder, and its processor does not load from the Hub: {_cause(error)}\n"
            "Check the name."
        ) from None


def _cause(error: Exception) -> str:
    return next(iter(str(error).strip().splitlines()), type(error).__name__)


def _sampling(own: Any, settings: dict[str, Any]) -> dict[str, Any]:
    """Complete the video settings, so that a requested number or rate of frames takes effect."""
    if own is None or not (settings.get("num_frames") or settings.get("fps")):
        return settings
    # SmolVLM takes a rate and a limit together, and the others one of the two.
    settings = (
        {"do_sample_frames": True}
        | ({} if own.fps and own.num_frames else {"fps": None, "num_frames": None})
        | settings
    )
    if older := vars(own).get("video_sampling"):
        names = {"fps": "fps", "num_frames": "max_frames"}
        settings["video_sampling"] = older | {names[key]: settings[key] for key in names if settings.get(key)}
    return settings


def _load(folder: Path, files: Files, trust_remote_code: bool) -> Any:
    """Load the processor in `folder`, with `files` in place of its own."""
    try:
        with tempfile.TemporaryDirectory(prefix="hp-processor-") as scratch:
            for file in folder.iterdir() if files else ():
                if file.is_file() and file.stat().st_size < _SMALL:
                    shutil.copyfile(file, Path(scratch, file.name))
            for name, content in files.items():
                Path(scratch, name).write_text(json.dumps(content), encoding="utf-8")
            processor = AutoProcessor.from_pretrained(
                scratch if files else folder, trust_remote_code=trust_remote_code
            )
    except Exception as error:  # each family's classes raise their own
        raise DataError(
            f"the processor in {folder} does not load: {_cause(error)}\nCheck its files and data.processor."
        ) from None
    if "image_processor" not in vars(processor):
        raise DataError(
            f"{folder} has no image processor.\nName a vision-language model, or use hp-text-sft."
        )
    return processor


def _check_keys(processor: Any, part: str, settings: Mapping[str, Any]) -> None:
    own = vars(processor).get(part)
    known = {*own.to_dict(), *own.valid_kwargs.__annotations__} if own else set()
    # The processor passes these itself at each call, whatever its files say.
    known -= set(vars(type(processor)).get("images_kwargs") or ())
    for key in settings.keys() - known:
        raise DataError(
            f"data.processor: {key} is not a setting of this {part}.\nIt has {', '.join(sorted(known))}."
        )


def _edited(folder: Path, processor: Any, changes: Files) -> Files:
    """Return the content of each processor file that `changes` touches."""

    def read(name: str) -> dict[str, Any]:
        return files.get(name) or (
            json.loads((folder / name).read_text("utf-8")) if (folder / name).exists() else {}
        )

    files: Files = {}
    for part, settings in changes.items():
        if not settings:
            continue
        joint = read(_JOINT_FILE)
        name = _JOINT_FILE if part in joint else _OWN_FILES[part]
        files[name] = (
            joint if part in joint else read(name) or json.loads(vars(processor)[part].to_json_string())
        )
        held = files[name][part] if part in joint else files[name]
        held |= settings
        # Qwen's older names win over `size`.
        for old, new in (("min_pixels", "shortest_edge"), ("max_pixels", "longest_edge")):
            if old in held and old not in settings and new in settings.get("size", ()):
                held[old] = settings["size"][new]
    return files


def _token_limit_settings(processor: Any, tokens: int) -> dict[str, Any]:
    """Return settings under which no image takes more than `tokens`.

    `Media` checks what they cannot bound.
    """
    own = processor.image_processor.to_dict()
    if own.get("merge_size"):
        pixels = min(tokens * (own["patch_size"] * own["merge_size"]) ** 2, own["size"]["longest_edge"])
        size = {"longest_edge": pixels, "shortest_edge": min(own["size"]["shortest_edge"], pixels // 4)}
        changed = {"size": size, "max_pixels": pixels, "min_pixels": size["shortest_edge"]}
        return changed if pixels < own["size"]["longest_edge"] else {}
    if own.get("max_soft_tokens"):
        fitting = [size for size in _GEMMA_4_SIZES if size <= min(tokens, own["max_soft_tokens"])]
        return {"max_soft_tokens": max(fitting, default=_GEMMA_4_SIZES[0])}
    if merge := vars(processor).get("spatial_merge_size"):
        edge = math.isqrt(tokens) * processor.patch_size * merge
        return {"size": {"longest_edge": edge}} if edge < own["size"]["longest_edge"] else {}
    if own.get("encoder_patch_size"):
        # A large image becomes tiles, and the whole image once more.
        whole = min(tokens, own["max_image_tokens"])
        tiles = (tokens - whole) // (
            own["tile_size"] // own["encoder_patch_size"] // own["downsample_factor"]
        ) ** 2
        split = (
            {"max_tiles": min(tiles, own["max_tiles"])}
            if tiles >= own["min_tiles"]
            else {"do_image_splitting": False}
        )
        return {
            "max_image_tokens": whole,
            "min_image_tokens": min(own["min_image_tokens"], max(whole // 4, 1)),
        } | split
    if own.get("do_image_splitting"):
        # A square of tiles, and the whole image once more.
        side = math.isqrt(max(tokens // processor.image_seq_len - 1, 0))
        edge = min(side * own["max_image_size"]["longest_edge"], own["size"]["longest_edge"])
        return {"size": {"longest_edge": edge}} if side > 1 else {"do_image_splitting": False}
    return {}
