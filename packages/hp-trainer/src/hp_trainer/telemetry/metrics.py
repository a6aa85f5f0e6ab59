"""The names under which a step's and an evaluation's results are logged."""

from collections.abc import Sequence

from hp_trainer.trainer.outputs import StepOutput


def named_metrics(
    prefix: str, loss_name: str, output: StepOutput, sources: Sequence[str]
) -> dict[str, float]:
    """Return the loss, its metrics and, if there are several sources, each one's loss, all under `prefix`."""
    found = {loss_name: output.loss, **output.metrics}
    if len(sources) > 1:
        found |= {f"loss/{sources[source]}": loss for source, loss in output.loss_by_source.items()}
    return {f"{prefix}/{name}": value for name, value in found.items()}
