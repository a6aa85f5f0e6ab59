"""Summarizes where a step's time goes, which rank the others wait for, and what is most likely to help."""

from collections import Counter
from pathlib import Path
from statistics import fmean
from typing import Any

from hp_profiler.traces import KINDS, TimeBreakdown, read_npu_table, read_trace

_TOP = 10
# Each kind has the share of a step from which it is a bottleneck, and the advice for it.
_ADVICE = {
    "data": (
        0.1,
        "Reading data holds the step up. Put the files on a local disk; for media, lower "
        "data.max_image_tokens or data.video_frames.",
    ),
    "checkpoint": (
        0.1,
        "Saving holds the step up. Keep checkpoint.async_save=true, and raise checkpoint.every_steps.",
    ),
    "evaluation": (
        0.2,
        "Evaluation takes much of the time. Raise training.eval_steps, or set training.eval_iters.",
    ),
    "communication": (
        0.2,
        "The ranks spend long on collectives. Raise training.global_batch_size, set "
        "fsdp_config.reshard_after_forward=false, or lower fsdp_config.dp_shard_size.",
    ),
    "optimizer": (
        0.2,
        "The update is large beside the step. Raise training.global_batch_size, or train fewer weights with "
        "lora.rank.",
    ),
    "overhead": (
        0.3,
        "Python is slower than the operators that it starts. Raise training.micro_batch_tokens, or use "
        "hp-graph-train.",
    ),
    "attention": (
        0.4,
        "Long documents make attention the main cost. Lower data.max_seq_len, or spread them with "
        "accelerator.cp_size.",
    ),
    "other_compute": (0.4, "Small operators take much of the time. hp-graph-train fuses them."),
}
_AT_BEST = (
    "Matmuls lead, as they should. What is left is to need less of them: training.precision=bf16 where "
    "the device has it, lora.rank, or model.activation_checkpointing=none."
)
_SLOW_RANK = (
    "Check its device and what else runs there; if documents differ much in length, raise "
    "training.global_batch_size."
)


def summarize(folder: Path | str) -> dict[str, Any]:
    """Summarize each rank's newest trace in a run's or a profile's folder. Times are seconds per step."""
    ranks = dict(sorted(_read(Path(folder)).items()))
    if not ranks:
        raise ValueError(f"{folder} holds no trace")
    seconds = {kind: fmean(spent.seconds[kind] for spent in ranks.values()) for kind in KINDS}
    step, operators = sum(seconds.values()), Counter[str]()
    for spent in ranks.values():
        operators.update({name: own / len(ranks) for name, own in spent.operators.items()})
    # The rank that the others wait for is the one that does not wait itself.
    waits = {rank: spent.seconds["communication"] for rank, spent in ranks.items()}
    last, *others = sorted(waits, key=waits.__getitem__)
    lag = fmean(waits[rank] for rank in others) - waits[last] if others else 0.0
    straggler = last if lag > 0.15 * step else None
    # Time spent waiting for a straggler must not be blamed on the network.
    judged = seconds if straggler is None else ranks[last].seconds
    excess = {kind: judged[kind] / step / share for kind, (share, _) in _ADVICE.items()}
    worst = max(excess, key=excess.__getitem__)
    bottleneck, advice = (worst, _ADVICE[worst][1]) if excess[worst] > 1 else ("matmul", _AT_BEST)
    if straggler is not None:
        if bottleneck not in ("data", "checkpoint"):
            bottleneck, advice = "straggler", _SLOW_RANK
        advice = f"The others wait {lag:.3f} s a step for rank {last}. {advice}"
    return {
        "steps": ranks[last].steps,
        "step_seconds": step,
        "seconds": seconds,
        "shares": {kind: value / step for kind, value in seconds.items()},
        "ranks": {rank: spent.seconds for rank, spent in ranks.items()},
        "idle": {
            rank: {cause: own for cause, own in spent.idle.items() if own} for rank, spent in ranks.items()
        },
        "top_operators": [{"name": name, "seconds": own} for name, own in operators.most_common(_TOP)],
        "straggler": straggler,
        "bottleneck": bottleneck,
        "advice": advice,
    }


def _read(folder: Path) -> dict[int, TimeBreakdown]:
    found = {}
    for place in (folder, *folder.glob("rank_*"), *folder.glob("profile/rank_*")):
        rank = place.resolve().name.removeprefix("rank_")
        files = (
            [*place.glob("*.pt.trace.json"), *place.rglob("step_trace_time.csv")] if rank.isdecimal() else []
        )
        if newest := max(files, key=lambda file: file.stat().st_mtime, default=None):
            found[int(rank)] = read_npu_table(newest) if newest.suffix == ".csv" else read_trace(newest)
    return found
