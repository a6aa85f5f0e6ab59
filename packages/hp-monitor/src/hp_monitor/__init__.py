"""Training metrics, and the places they are written to."""

from hp_monitor.console import Console
from hp_monitor.meter import Consumed, Meter, StepSizes
from hp_monitor.sinks import JsonLines, Sink, TensorBoard

__all__ = ["Console", "Consumed", "JsonLines", "Meter", "Sink", "StepSizes", "TensorBoard"]
