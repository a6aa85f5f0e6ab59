"""Adds images and video to training samples, through a model's own processor."""

from hp_data_vlm.processor import MediaConfig
from hp_data_vlm.reader import Media
from hp_data_vlm.torch_data import ChatTransform, MediaDataset, collate

__all__ = ["ChatTransform", "Media", "MediaConfig", "MediaDataset", "collate"]
