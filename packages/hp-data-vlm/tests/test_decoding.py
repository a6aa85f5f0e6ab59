import io

import av
import numpy as np
import pytest
from PIL import Image

from hp_data import RecordError
from hp_data_vlm import decoding
from hp_testkit.vision import picture, write_video


def encoded(image, kind="PNG", **options):
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


def palette():
    image = Image.new("P", (3, 2), 1)
    image.putpalette([0, 0, 0, 10, 200, 30])
    return image


@pytest.mark.parametrize(
    ("data", "colour"),
    [
        (encoded(Image.new("RGBA", (3, 2), (0, 0, 0, 0))), (255, 255, 255)),
        (encoded(Image.new("LA", (3, 2), (0, 128))), (127, 127, 127)),
        (encoded(palette()), (10, 200, 30)),
        (encoded(palette(), "GIF", transparency=1), (255, 255, 255)),
        (encoded(Image.new("L", (1, 1), 77)), (77, 77, 77)),
        (encoded(Image.new("1", (3, 2), 1)), (255, 255, 255)),
        (encoded(Image.new("CMYK", (3, 2), (255, 0, 0, 0)), "TIFF"), (0, 255, 255)),
        (encoded(Image.new("I;16", (3, 2), 257 * 100)), (100, 100, 100)),
        (encoded(Image.new("F", (3, 2), 0.2), "TIFF"), (51, 51, 51)),
    ],
    ids=["clear", "half-clear", "palette", "clear-palette", "grey", "bits", "cmyk", "16-bit", "float"],
)
def test_an_image_has_the_colour_that_a_viewer_shows(data, colour):
    found = decoding.decode_image(data, "x")
    assert found.mode == "RGB" and found.getpixel((0, 0)) == colour


def test_a_photo_is_turned_upright():
    image, exif = picture(5, 3), Image.Exif()
    exif[0x0112] = 6
    assert np.array_equal(
        decoding.decode_image(encoded(image, exif=exif), "x"), np.rot90(np.asarray(image), -1)
    )


@pytest.mark.parametrize(
    "data", [b"", b"text", encoded(picture(64, 64))[:-900], encoded(picture(64, 64), "JPEG")[:-900]], ids=len
)
def test_a_broken_image_is_named(data):
    with pytest.raises(RecordError, match="a.png is no readable image"):
        decoding.decode_image(data, "a.png")


def test_too_many_pixels_are_refused_from_the_header():
    with pytest.raises(RecordError, match="100,000,000 pixels"):
        decoding.decode_image(b"P5 10001 10000 255 ", "big.pgm")


@pytest.mark.parametrize(
    ("name", "codec"),
    [("a.mp4", "libx264"), ("a.avi", "mpeg4"), ("a.webm", "libvpx"), ("a.ts", "mpeg2video")],
)
def test_chosen_frames_are_those_of_a_whole_decoding(name, codec, tmp_path):
    frames = [Image.new("RGB", (32, 16), (4 * n, 250 - 4 * n, 9)) for n in range(60)]
    file, chosen = write_video(tmp_path / name, frames, codec, g="10", bf="2"), [0, 13, 14, 14, 41, 59]
    with av.open(str(file)) as container:
        whole = np.stack([frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)])
    found, metadata = decoding.decode_video(file.read_bytes(), name, lambda _: chosen)
    assert metadata.total_num_frames == 60 and np.array_equal(found, whole[chosen])


def test_a_late_frame_is_reached_without_the_early_ones(tmp_path, monkeypatch):
    file = write_video(tmp_path / "a.mp4", [picture(32, 16, n) for n in range(60)], "libx264", g="10")
    monkeypatch.delattr(decoding, "_from_the_start")
    assert len(decoding.decode_video(file.read_bytes(), "a", lambda _: [58])[0]) == 1


@pytest.mark.parametrize("cut", [0, 20, 300])
def test_a_broken_video_is_named(cut, tmp_path):
    data = write_video(tmp_path / "a.mp4", [picture(32, 16)] * 5, "libx264").read_bytes()[:cut]
    with pytest.raises(RecordError, match="a.mp4 is no readable video"):
        decoding.decode_video(data, "a.mp4", lambda _: [0])
