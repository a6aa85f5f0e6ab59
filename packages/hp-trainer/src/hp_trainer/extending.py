"""What an app's own engine and limits are made of. Unlike `hp_trainer` itself, this imports torch."""

from hp_trainer.app import cache_root
from hp_trainer.config.schema import Config
from hp_trainer.engine import EagerEngine, Reported
from hp_trainer.support import UNPACKED, Case, Limit

__all__ = ["UNPACKED", "Case", "Config", "EagerEngine", "Limit", "Reported", "cache_root"]
