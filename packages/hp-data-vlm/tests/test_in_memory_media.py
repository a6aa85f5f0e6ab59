"""Images of records in memory reach the model as those of a file do."""

import numpy as np
import pytest
import torch
from PIL import Image

from hp_data import DataConfig, DataError, RecordEncoder, load_dataset, save_records
from hp_data_vlm import Media, MediaConfig
from hp_testkit import vision

QUESTION = {"question": "What?", "answer": "This."}


@pytest.fixture(scope="module")
def reader(vlms):
    return Media(vlms("qwen2_5_vl"))


@pytest.fixture(autouse=True)
def png(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    vision.picture(40, 24).save("a.png")
    return tmp_path / "a.png"


def loaded(address, reader):
    dataset = load_dataset(address, reader.tokenizer, DataConfig(media=reader))
    return dataset.corpus.samples(dataset.records)


def encoded(records, reader):
    return RecordEncoder(reader.tokenizer, DataConfig(media=reader)).encode(records).samples


def assert_same_inputs(found, expected, reader):
    def inputs(samples):
        return [reader.model_inputs(torch.from_numpy(s.input_ids).long(), s.media) for s in samples]

    torch.testing.assert_close(inputs(found), inputs(expected), rtol=0, atol=0)


def test_every_way_to_hold_an_image_equals_its_file(reader, read, png):
    datasets = pytest.importorskip("datasets")
    _, expected = read([QUESTION | {"image": "a.png"}])
    for value in ("a.png", png, png.read_bytes(), Image.open(png), vision.picture(40, 24)):
        collections = [[QUESTION | {"image": value}], [QUESTION | {"images": (value,)}]]
        if value is not png:
            table = datasets.Dataset.from_list([QUESTION | {"images": [value]}])
            table = table.cast_column("images", datasets.List(datasets.Image()))
            collections += [table, table.with_format("torch"), table.with_transform(dict)]
        for records in collections:
            assert_same_inputs(loaded(save_records(records, "x"), reader), expected, reader)
            assert_same_inputs(encoded(records, reader), expected, reader)


@pytest.mark.parametrize(
    ("mode", "suffix"), [("RGB", "jpg"), ("CMYK", "jpg"), ("P", "gif"), ("RGBA", "png"), ("I;16", "png")]
)
def test_saving_an_image_keeps_its_pixels_orientation_and_transparency(reader, read, mode, suffix):
    noise = np.random.default_rng(0).integers(0, 2**16, (24, 40), np.uint16)
    image = Image.fromarray(noise) if mode == "I;16" else vision.picture(40, 24).convert(mode)
    exif = Image.Exif()
    exif[0x0112] = 6
    image.save(f"b.{suffix}", exif=exif, **({"transparency": image.getpixel((0, 0))} if mode == "P" else {}))
    found = loaded(save_records([QUESTION | {"image": Image.open(f"b.{suffix}")}], "x"), reader)
    assert_same_inputs(found, read([QUESTION | {"image": f"b.{suffix}"}])[1], reader)


def test_relative_paths_start_where_the_records_were_saved(reader, vlms, png, monkeypatch):
    records = [QUESTION | {"image": "a.png"}]
    address = save_records(records, "data.source")
    (other := png.parent / "other").mkdir()
    vision.picture(24, 24).save(other / "a.png")
    rooted = Media(vlms("qwen2_5_vl"), MediaConfig(media_root=str(other)))
    for samples in (loaded(address, rooted), encoded(records, rooted)):
        assert samples[0].media[0].path == str(other / "a.png")
    monkeypatch.chdir(other)
    assert loaded(address, reader)[0].media[0].path == str(png)
    assert loaded(save_records(records, "data.source"), reader)[0].media[0].path == str(other / "a.png")


def test_a_damaged_image_is_named_by_its_record(reader, png):
    png.write_bytes(png.read_bytes()[:-60])
    for use in (
        lambda records: loaded(save_records(records, "records"), reader),
        lambda r: encoded(r, reader),
    ):
        with pytest.raises(DataError, match=r"^records\[1\]: .*truncated"), Image.open(png) as image:
            use([QUESTION, QUESTION | {"image": image}])


def test_token_ids_that_stand_for_an_image_are_refused(reader):
    with pytest.raises(DataError, match="carries no media"):
        encoded([{"prompt_ids": [*reader.feature_tokens], "completion_ids": [1], "image": "a.png"}], reader)
