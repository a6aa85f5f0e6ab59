"""A map-style data set, a record transform and a collator, for a plain transformers training loop."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from hp_data import DataConfig, Dataset, RecordEncoder, RecordError, Sample
from hp_data_vlm.reader import Media, concatenate_inputs, padded_cat

_IGNORED = -100


class MediaDataset(torch.utils.data.Dataset[dict[str, Tensor]]):
    """Gives each training sample as the model's arguments, with `labels`. Media is decoded on access."""

    def __init__(self, dataset: Dataset, media: Media) -> None:
        self._corpus, self._media = dataset.corpus, media
        counts = dataset.corpus.records["samples"][dataset.records]
        self._places = [
            (record, at)
            for record, n in zip(dataset.records.tolist(), counts, strict=True)
            for at in range(n)
        ]

    def __len__(self) -> int:
        return len(self._places)

    def __getitem__(self, index: int) -> dict[str, Tensor]:
        record, at = self._places[index]
        return _with_labels(self._corpus.samples([record])[at], self._media)


class ChatTransform:
    """Turns one record of any shape into the model's arguments, with `labels`. It takes Pillow images."""

    def __init__(self, media: Media, config: DataConfig | None = None) -> None:
        self._media = media
        self._encode = RecordEncoder(media.tokenizer, replace(config or DataConfig(), media=media))

    def __call__(self, record: Mapping[str, Any]) -> dict[str, Tensor]:
        samples = self._encode(record)
        if len(samples) != 1:
            raise RecordError(
                f"the record gives {len(samples)} samples.\nUse MediaDataset, which takes any number."
            )
        return _with_labels(samples[0], self._media)


def _with_labels(sample: Sample, media: Media) -> dict[str, Tensor]:
    if not set(sample.weights.tolist()) <= {0, 1}:
        raise RecordError(
            "a record has turn weights, which labels cannot carry.\nRemove them, or use hp-vlm-sft."
        )
    ids = torch.from_numpy(sample.input_ids).long()
    labels = ids.where(torch.from_numpy(sample.weights) > 0, _IGNORED)[None]
    return media.model_inputs(ids, sample.media) | {
        "labels": labels,
        "attention_mask": torch.ones_like(labels),
    }


def collate(samples: Sequence[Mapping[str, Tensor]]) -> dict[str, Tensor]:
    """Join samples into a batch that is padded on the right."""
    batch = concatenate_inputs(samples, one_sample=False)
    return batch | {"labels": padded_cat([sample["labels"] for sample in samples], 0, _IGNORED)}
