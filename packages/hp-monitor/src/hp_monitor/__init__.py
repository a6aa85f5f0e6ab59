"""Training metrics, the places they are written to, and the health of gradients.

Importing this loads no torch, so that `hp-monitor` answers at once.
"""

from hp_monitor.console import Console
from hp_monitor.flops import Attention, Matmuls, ModelCost
from hp_monitor.iceberg import IcebergTable
from hp_monitor.meter import Consumed, Meter, StepSizes
from hp_monitor.outcome import Comparison
from hp_monitor.peaks import peak_tflops
from hp_monitor.report import read_verdict, write_report
from hp_monitor.sinks import Forgiving, JsonLines, Sink, TensorBoard, WandB, as_strict_json, read_metrics
from hp_monitor.state import StateMonitor, expert_metrics
from hp_monitor.verdict import CHANCE, Verdict, judge_ranking, sign_test, sign_test_in_words

__all__ = [
    "CHANCE",
    "Attention",
    "Comparison",
    "Console",
    "Consumed",
    "Forgiving",
    "IcebergTable",
    "JsonLines",
    "Matmuls",
    "Meter",
    "ModelCost",
    "Sink",
    "StateMonitor",
    "StepSizes",
    "TensorBoard",
    "Verdict",
    "WandB",
    "as_strict_json",
    "expert_metrics",
    "judge_ranking",
    "peak_tflops",
    "read_metrics",
    "read_verdict",
    "sign_test",
    "sign_test_in_words",
    "write_report",
]
