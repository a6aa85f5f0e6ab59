"""For a plain transformers loop: a map-style data set and its collator."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from hp_data import Dataset
from hp_data_vlm.joining import joined, padded_cat
from hp_data_vlm.reader import Media

_IGNORED = -100


class MediaDataset(torch.utils.data.Dataset[dict[str, Tensor]]):
    """Each training sample as the model's arguments, with `labels`. Media is decoded when it is asked for."""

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
        sample = self._corpus.samples([record])[at]
        if not set(sample.weights.tolist()) <= {0, 1}:
            raise ValueError(f"{self._corpus.origin(record)} has turn weights, which labels cannot carry")
        ids = torch.from_numpy(sample.input_ids).long()
        labels = ids.where(torch.from_numpy(sample.weights) > 0, _IGNORED)[None]
        return self._media.model_inputs(ids, sample.media) | {
            "labels": labels,
            "attention_mask": torch.ones_like(labels),
        }


def collate(samples: Sequence[Mapping[str, Tensor]]) -> dict[str, Tensor]:
    """Padded on the right."""
    batch = joined(samples, one_sample=False)
    return batch | {"labels": padded_cat([sample["labels"] for sample in samples], 0, _IGNORED)}
