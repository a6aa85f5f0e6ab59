"""Decodes images with Pillow and chosen frames of videos with PyAV, into the pixels that a viewer shows."""

import io
import warnings
from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import av
import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError
from transformers.video_utils import VideoMetadata

from hp_data import RecordError

MAX_IMAGE_PIXELS = 100_000_000
MAX_VIDEO_PIXELS = 2_000_000_000  # of the chosen frames together


def decode_image(data: bytes, name: str) -> Image.Image:
    """Decode an image file's bytes, or raise a RecordError that calls it `name`."""
    try:
        with warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning):
            opened = Image.open(io.BytesIO(data))
        if opened.width * opened.height > MAX_IMAGE_PIXELS:
            raise Image.DecompressionBombError
        return _as_shown(opened)
    except Image.DecompressionBombError:
        raise RecordError(
            f"{name} is over the limit of {MAX_IMAGE_PIXELS:,} pixels.\nScale it down."
        ) from None
    except Exception as error:  # each format's decoder has its own
        cause = "its format is unknown" if isinstance(error, UnidentifiedImageError) else error
        raise RecordError(f"{name} is no readable image ({cause}).\nReplace it.") from None


def encode_image(image: Image.Image) -> bytes:
    """Return the bytes of an uncompressed file that holds the image as a viewer shows it."""
    try:
        _as_shown(image).save(file := io.BytesIO(), "BMP")
    except Exception as error:  # Pillow decodes lazily, so a damaged file shows only now
        raise RecordError(f"the record's image cannot be decoded ({error}).\nReplace it.") from None
    return file.getvalue()


def _as_shown(image: Image.Image) -> Image.Image:
    """Return the image upright and in 8-bit RGB, with any transparency on white."""
    image = ImageOps.exif_transpose(image)
    if image.mode.startswith(("I", "F")):
        # Pillow's own conversion clips at 255, which turns a 16-bit image white.
        values = np.asarray(image, np.float32)
        full = 65535 if image.mode.startswith("I;16") or values.max() > 255 else 255
        full = 1 if image.mode == "F" and values.max() <= 1 else full
        image = Image.fromarray((values * (255 / full)).round().clip(0, 255).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


def decode_video(
    data: bytes, name: str, choose: Callable[[VideoMetadata], Sequence[int]]
) -> tuple[np.ndarray, VideoMetadata]:
    """Return the frames that `choose` picks, upright and as [frames, height, width, 3], and the metadata."""
    try:
        with _opened(data) as container:
            stream = container.streams.video[0]
            # Packets cost little, and a container's own count of frames may be missing or wrong.
            packets = [(p.pts, p.is_keyframe) for p in container.demux(stream) if p.size and not p.is_discard]
            fps = float(stream.average_rate or stream.guessed_rate or 24)
            metadata = VideoMetadata(
                len(packets), fps, stream.width, stream.height, len(packets) / fps, "pyav"
            )
        metadata.frames_indices = indices = [int(index) for index in choose(metadata)]
        if len(indices) * stream.width * stream.height > MAX_VIDEO_PIXELS:
            raise RecordError(
                f"{len(indices)} frames of {name} are over the limit of {MAX_VIDEO_PIXELS:,} pixels.\n"
                "Set data.video_frames."
            )
        frames = _by_seeking(data, packets, indices) or dict(_from_the_start(data, indices))
        if not indices or len(frames) < len(set(indices)):
            raise ValueError("it ends early")
        return np.stack([frames[index] for index in indices]), metadata
    except RecordError:
        raise
    except (av.FFmpegError, IndexError, ValueError) as error:
        raise RecordError(f"{name} is no readable video ({error}).\nReplace it.") from None


def _opened(data: bytes) -> Any:
    # No protocol is allowed, so that a playlist cannot have other files or addresses opened.
    return av.open(io.BytesIO(data), options={"protocol_whitelist": "none"})


def _by_seeking(
    data: bytes, packets: list[tuple[Any, bool]], indices: list[int]
) -> dict[int, np.ndarray] | None:
    """Decode each frame from the key frame before it. Return None if the time stamps cannot be trusted."""
    if any(time is None for time, _ in packets):
        return None
    times, keys = sorted(time for time, _ in packets), sorted(time for time, is_key in packets if is_key)
    found: dict[int, np.ndarray] = {}
    with _opened(data) as container:
        # An AVI file counts frames in the order of decoding.
        if container.format.name == "avi" or not keys:
            return None
        stream, reached = container.streams.video[0], keys[0]
        frames = container.decode(stream)
        for index in sorted(set(indices)):
            if (key := keys[max(bisect_right(keys, times[index]) - 1, 0)]) > reached:
                container.seek(key, stream=stream)
                frames = container.decode(stream)
            frame = next((f for f in frames if f.pts is None or f.pts >= times[index]), None)
            if frame is None or frame.pts != times[index]:
                return None
            found[index], reached = _upright(frame), frame.pts
    return found


def _from_the_start(data: bytes, indices: list[int]) -> Iterator[tuple[int, np.ndarray]]:
    wanted = set(indices)
    with _opened(data) as container:
        for index, frame in zip(range(max(indices, default=-1) + 1), container.decode(video=0), strict=False):
            if index in wanted:
                yield index, _upright(frame)


def _upright(frame: Any) -> np.ndarray:
    return np.rot90(np.asarray(frame.to_ndarray(format="rgb24")), round(frame.rotation / 90))
