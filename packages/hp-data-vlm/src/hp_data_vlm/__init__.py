"""Images and video in training samples, through a model's own processor."""

from hp_data_vlm.own_loop import ChatTransform, MediaDataset, collate
from hp_data_vlm.reader import Media
from hp_data_vlm.settings import MediaConfig

__all__ = ["ChatTransform", "Media", "MediaConfig", "MediaDataset", "collate"]
