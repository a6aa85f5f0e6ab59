import functools
import json

import pytest

from hp_data import DataConfig, load_dataset
from hp_data_vlm import Media, MediaConfig
from hp_testkit import vision


@pytest.fixture(scope="session")
def vlms(tmp_path_factory):
    return functools.cache(lambda family: vision.save_tiny_vlm(tmp_path_factory.mktemp(family), family))


@pytest.fixture
def read(vlms, tmp_path):
    """Records or a file as a reader and its samples. `media` holds MediaConfig's fields."""

    def samples(records, family="qwen2_5_vl", media=None, **settings):
        file = tmp_path / "records.jsonl" if isinstance(records, list) else records
        if isinstance(records, list):
            file.write_text("".join(json.dumps(record) + "\n" for record in records))
        reader = Media(vlms(family), MediaConfig(**media or {}))
        dataset = load_dataset(str(file), reader.tokenizer, DataConfig(media=reader, **settings))
        return reader, dataset.corpus.samples(dataset.records)

    return samples
