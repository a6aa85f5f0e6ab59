"""Data, tensor, sequence, context, expert and pipeline parallelism for a plain PyTorch module."""

from hp_kernels import attend, document_ranges, gradient_sum
from hp_parallel.collectives import all_gather, all_reduce, reduce_scatter
from hp_parallel.config import ParallelConfig
from hp_parallel.context_parallel import ContextCut
from hp_parallel.data_parallel.parameters import LocalShard, Weights
from hp_parallel.data_parallel.precision import fp32_parameters, keep_in_fp32
from hp_parallel.distribute import compiles_by_default, distribute
from hp_parallel.expert_parallel.stacked import stack_experts
from hp_parallel.muon import Muon, hidden_matrices
from hp_parallel.pipeline.pipeline import Pipeline
from hp_parallel.pipeline.stages import StageEnd
from hp_parallel.plan.derive import derive_plan
from hp_parallel.plan.plan import Plan
from hp_parallel.plan.styles import Custom, PlanError, Split, is_expert_weight, is_stacked_experts
from hp_parallel.wrapping import is_forward_replaced, replace_forward, wrap_forward

__all__ = [
    "ContextCut",
    "Custom",
    "LocalShard",
    "Muon",
    "ParallelConfig",
    "Pipeline",
    "Plan",
    "PlanError",
    "Split",
    "StageEnd",
    "Weights",
    "all_gather",
    "all_reduce",
    "attend",
    "compiles_by_default",
    "derive_plan",
    "distribute",
    "document_ranges",
    "fp32_parameters",
    "gradient_sum",
    "hidden_matrices",
    "is_expert_weight",
    "is_forward_replaced",
    "is_stacked_experts",
    "keep_in_fp32",
    "reduce_scatter",
    "replace_forward",
    "stack_experts",
    "wrap_forward",
]
