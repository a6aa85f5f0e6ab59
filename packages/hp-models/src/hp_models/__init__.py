"""Makes an unmodified transformers model trainable: checks it, loads it tensor by tensor, and exports it."""

from hp_kernels import use_own_matmul
from hp_models.adapters.lora import Lora
from hp_models.architecture.build import build_model, freeze
from hp_models.architecture.classes import auto_class, with_vision_tower
from hp_models.architecture.families import VISION, Family
from hp_models.errors import ModelError
from hp_models.features.moe import RouterOutputs
from hp_models.features.stateful import use_torch_operators
from hp_models.features.vision import MediumInput
from hp_models.forward.execution_path import ExecutionPath
from hp_models.forward.inputs import HeadTask, HiddenStates, ModelInputs, Reweighting
from hp_models.forward.objective import LossNormalizer, LossOutput, Objective
from hp_models.io.dither import dither
from hp_models.io.export import export_model
from hp_models.io.loader import PretrainedLoader
from hp_models.io.output_folder import OutputFolder
from hp_models.io.prompt_defaults import PromptDefaults
from hp_models.io.served_files import TokenizerEdits
from hp_models.io.source import ModelSource
from hp_models.memory.rounding import round_as_trained
from hp_models.model_with_loss import ModelWithLoss
from hp_models.probing.probe import probe
from hp_models.probing.tiny import tiny_model
from hp_models.sharding_plan import plan_stage

# These are the names of version 0.1.
Choices = RouterOutputs
Inputs = ModelInputs
Losses = LossOutput
Method = ExecutionPath
Stage = ModelWithLoss
StartingWeights = PretrainedLoader
Totals = LossNormalizer
miniature = tiny_model

__all__ = [
    "VISION",
    "Choices",
    "ExecutionPath",
    "Family",
    "HeadTask",
    "HiddenStates",
    "Inputs",
    "Lora",
    "LossNormalizer",
    "LossOutput",
    "Losses",
    "MediumInput",
    "Method",
    "ModelError",
    "ModelInputs",
    "ModelSource",
    "ModelWithLoss",
    "Objective",
    "OutputFolder",
    "PretrainedLoader",
    "PromptDefaults",
    "Reweighting",
    "RouterOutputs",
    "Stage",
    "StartingWeights",
    "TokenizerEdits",
    "Totals",
    "auto_class",
    "build_model",
    "dither",
    "export_model",
    "freeze",
    "miniature",
    "plan_stage",
    "probe",
    "round_as_trained",
    "tiny_model",
    "use_own_matmul",
    "use_torch_operators",
    "with_vision_tower",
]
