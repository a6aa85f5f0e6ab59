"""Decodes images into the RGB pixels that a viewer shows."""

import io
import warnings

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from hp_data import RecordError

MAX_PIXELS = 100_000_000


def decode_image(data: bytes, name: str) -> Image.Image:
    """Decode an image file's bytes, or raise a RecordError that calls it `name`."""
    try:
        with warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning):
            opened = Image.open(io.BytesIO(data))
        if opened.width * opened.height > MAX_PIXELS:
            raise Image.DecompressionBombError
        return as_shown(opened)
    except Image.DecompressionBombError:
        raise RecordError(f"{name} is over the limit of {MAX_PIXELS:,} pixels.\nScale it down.") from None
    except Exception as error:  # each format's decoder has its own
        cause = "its format is unknown" if isinstance(error, UnidentifiedImageError) else error
        raise RecordError(f"{name} is no readable image ({cause}).\nReplace it.") from None


def encode_image(image: Image.Image) -> bytes:
    """Return the bytes of an uncompressed file that holds the image as a viewer shows it."""
    try:
        as_shown(image).save(file := io.BytesIO(), "BMP")
    except Exception as error:  # Pillow decodes lazily, so a damaged file shows only now
        raise RecordError(f"the record's image cannot be decoded ({error}).\nReplace it.") from None
    return file.getvalue()


def as_shown(image: Image.Image) -> Image.Image:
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
