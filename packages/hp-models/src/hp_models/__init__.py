"""An unmodified transformers model as a Stage: checked, loaded a tensor at a time, and exported."""

from hp_models.build import build_model, freeze
from hp_models.errors import ModelError
from hp_models.export import export_model
from hp_models.families import Family
from hp_models.probe import probe
from hp_models.served_files import TokenizerEdits
from hp_models.source import ModelSource
from hp_models.stage import Method, Stage
from hp_models.start import StartingWeights

__all__ = [
    "Family",
    "Method",
    "ModelError",
    "ModelSource",
    "Stage",
    "StartingWeights",
    "TokenizerEdits",
    "build_model",
    "export_model",
    "freeze",
    "probe",
]
