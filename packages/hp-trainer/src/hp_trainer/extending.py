"""What an app's own engine and limits are made of. Unlike `hp_trainer` itself, this imports torch."""

from hp_trainer.trainer.engine import EagerEngine, EngineOutput
from hp_trainer.trainer.model.support import UNPACKED, Case, Limit

__all__ = ["UNPACKED", "Case", "EagerEngine", "EngineOutput", "Limit"]
