"""Lay a module out over a mesh, and attend over packed documents."""

from hp_parallel.attention.op import attend
from hp_parallel.attention.ranges import document_ranges
from hp_parallel.collectives import all_gather, all_reduce, reduce_scatter
from hp_parallel.config import ParallelConfig
from hp_parallel.context import ContextCut
from hp_parallel.distribute import distribute
from hp_parallel.errors import PlanError
from hp_parallel.experts import stack_experts
from hp_parallel.pipeline import Pipeline, StageEnd
from hp_parallel.plan import Plan
from hp_parallel.planning import derive_plan
from hp_parallel.replicated import gradient_sum
from hp_parallel.styles import Custom, Split
from hp_parallel.weights import Piece, Weights

__all__ = [
    "ContextCut",
    "Custom",
    "ParallelConfig",
    "Piece",
    "Pipeline",
    "Plan",
    "PlanError",
    "Split",
    "StageEnd",
    "Weights",
    "all_gather",
    "all_reduce",
    "attend",
    "derive_plan",
    "distribute",
    "document_ranges",
    "gradient_sum",
    "reduce_scatter",
    "stack_experts",
]
