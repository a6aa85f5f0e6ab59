"""What a classifier's answers show beside its accuracy: recall, confusions and calibration."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from hp_sampling import Labels

_BINS, _CONFUSIONS = 10, 10


def by_label(lines: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """Return `recall`, `confusions` and `calibration_error`, if the answers were chosen among labels."""
    if not (lines := [line for line in lines if line.get("probabilities") and line["reference"]]):
        return {}
    labels = Labels(tuple(lines[0]["probabilities"]))
    pairs = [(labels.named(line["reference"]) or line["reference"], line["answer"]) for line in lines]
    totals, counts = Counter(wanted for wanted, _ in pairs), Counter(pairs)
    recall = {name: {"value": counts[name, name] / total, "records": total} for name, total in totals.items()}
    wrong = [(pair, count) for pair, count in counts.most_common() if pair[0] != pair[1]][:_CONFUSIONS]
    gaps = [0.0] * _BINS
    for line, (wanted, given) in zip(lines, pairs, strict=True):
        confidence = line["probabilities"][given]
        gaps[min(int(confidence * _BINS), _BINS - 1)] += confidence - (wanted == given)
    return {
        "recall": dict(sorted(recall.items(), key=lambda item: (item[1]["value"], item[0]))),
        "confusions": [{"reference": wanted, "answer": given, "records": n} for (wanted, given), n in wrong],
        "calibration_error": sum(map(abs, gaps)) / len(lines),
    }
