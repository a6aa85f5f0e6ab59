"""Makes an unmodified transformers model trainable: checks it, loads it tensor by tensor, and exports it."""

from hp_models.adapters.settings import Lora
from hp_models.architecture.build import auto_class, build_model, freeze, with_vision_tower
from hp_models.architecture.families import VISION, Family
from hp_models.architecture.grouped import pin_grouped_experts
from hp_models.errors import ModelError
from hp_models.features.moe import RouterOutputs
from hp_models.features.score import is_classifier, to_score
from hp_models.features.stateful import use_torch_operators
from hp_models.features.vision import MediumInput
from hp_models.forward.execution_path import ExecutionPath
from hp_models.forward.inputs import HeadTask, HiddenStates, ModelInputs, Reweighting
from hp_models.forward.objective import LossNormalizer, LossOutput, Objective
from hp_models.fused.layers import fuse_for_generation
from hp_models.gguf.export import GgufExport
from hp_models.io.attached_adapter import AttachedAdapter
from hp_models.io.dither import dither
from hp_models.io.export import ADAPTER_FILES, export_model, write_adapter
from hp_models.io.hub_repository import HubRepository
from hp_models.io.loader import PretrainedLoader
from hp_models.io.model_card import CardContent
from hp_models.io.output_folder import OutputFolder
from hp_models.io.prompt_defaults import PromptDefaults
from hp_models.io.served_files import TokenizerEdits, special_text_tokens
from hp_models.io.source import ModelSource
from hp_models.io.upload import Upload
from hp_models.model_with_loss import ModelWithLoss
from hp_models.probing.probe import probe
from hp_models.probing.tiny import tiny_model
from hp_models.sharding_plan import plan_stage

__all__ = [
    "ADAPTER_FILES",
    "VISION",
    "AttachedAdapter",
    "CardContent",
    "ExecutionPath",
    "Family",
    "GgufExport",
    "HeadTask",
    "HiddenStates",
    "HubRepository",
    "Lora",
    "LossNormalizer",
    "LossOutput",
    "MediumInput",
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
    "TokenizerEdits",
    "Upload",
    "auto_class",
    "build_model",
    "dither",
    "export_model",
    "freeze",
    "fuse_for_generation",
    "is_classifier",
    "pin_grouped_experts",
    "plan_stage",
    "probe",
    "special_text_tokens",
    "tiny_model",
    "to_score",
    "use_torch_operators",
    "with_vision_tower",
    "write_adapter",
]
