"""An unmodified transformers model as a Stage: checked, loaded a tensor at a time, and exported."""

from hp_models.build import auto_class, build_model, freeze
from hp_models.errors import ModelError
from hp_models.export import export_model
from hp_models.families import VISION, Family
from hp_models.inputs import Inputs, Totals
from hp_models.lean.matmul import use_own_matmul
from hp_models.lora import Lora
from hp_models.media import MediumInput
from hp_models.miniature import miniature
from hp_models.planning import plan_stage
from hp_models.probe import probe
from hp_models.routing import Choices
from hp_models.served_files import TokenizerEdits
from hp_models.source import ModelSource
from hp_models.stage import Losses, Method, Objective, Stage
from hp_models.start import StartingWeights

__all__ = [
    "VISION",
    "Choices",
    "Family",
    "Inputs",
    "Lora",
    "Losses",
    "MediumInput",
    "Method",
    "ModelError",
    "ModelSource",
    "Objective",
    "Stage",
    "StartingWeights",
    "TokenizerEdits",
    "Totals",
    "auto_class",
    "build_model",
    "export_model",
    "freeze",
    "miniature",
    "plan_stage",
    "probe",
    "use_own_matmul",
]
