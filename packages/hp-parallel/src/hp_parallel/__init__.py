"""Lay a module out over a mesh, and attend over packed documents."""

from hp_parallel.attention.op import attend
from hp_parallel.attention.ranges import document_ranges
from hp_parallel.distribute import ParallelConfig, distribute
from hp_parallel.weights import Weights

__all__ = ["ParallelConfig", "Weights", "attend", "distribute", "document_ranges"]
