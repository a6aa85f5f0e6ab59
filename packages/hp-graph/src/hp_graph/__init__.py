"""Forward and backward captured as one graph, and made parallel by passes."""

from hp_graph.compiler import GraphCompiler
from hp_graph.config import GraphParallelPlan, PassConfig, TrainerConfig
from hp_graph.errors import CaptureError
from hp_graph.summary import Summary, summarize
from hp_graph.trainer import GraphTrainer

__all__ = [
    "CaptureError",
    "GraphCompiler",
    "GraphParallelPlan",
    "GraphTrainer",
    "PassConfig",
    "Summary",
    "TrainerConfig",
    "summarize",
]
