"""What an app's own engine and limits are made of. Unlike `hp_trainer` itself, this imports torch."""

from hp_mesh import cache_root
from hp_trainer.config.schema import Config
from hp_trainer.trainer.engine import EagerEngine, EngineOutput
from hp_trainer.trainer.model.support import UNPACKED, Case, Limit

Reported = EngineOutput  # an older name, which stays in the API

__all__ = ["UNPACKED", "Case", "Config", "EagerEngine", "EngineOutput", "Limit", "Reported", "cache_root"]
