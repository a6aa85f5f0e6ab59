"""How long a run will take, by arithmetic before its first step."""

from statistics import fmean

from hp_data import Report
from hp_monitor import peak_tflops
from hp_trainer.run.prepare import RunSpec
from hp_trainer.trainer.flops import FlopCounter
from hp_trainer.trainer.sharing import shortest_shared_run

_SHARE_OF_PEAK = 0.5
# What a step costs beside its arithmetic: for each layer's Python, and on a CPU for each weight that trains.
_SECONDS_A_LAYER, _SECONDS_A_WEIGHT = 2e-3, 1e-9
_WRITING = 4  # what sampling and training on a token cost, in tokens of training


def forecast(run: RunSpec) -> str:
    """Return the time of the steps that are left, with their evaluations, in words."""
    spec, mesh, data = run.setup.spec, run.setup.mesh, run.data
    steps, counter = data.profile.first_steps(), FlopCounter(spec.model)
    peak = run.config.metrics.peak_tflops or peak_tflops(mesh.device, spec.parallel.compute_dtype)
    tokens = fmean(sum(map(len, step)) for step in steps)
    a_token = fmean(map(counter.of_samples, steps)) / tokens / (_SHARE_OF_PEAK * peak * 1e12 * mesh.size)
    if completions := data.profile.completions:
        sampled = run.config.training.global_batch_size * completions * run.config.generation.max_new_tokens
        tokens += _WRITING * sampled * (data.profile.turns or 1)
    elif not spec.model.unshared:
        report, batch = (
            Report(data.dataset, data.preprocessor.tokenizer),
            run.config.training.global_batch_size,
        )
        sharing = report.sharing(batch, shortest_shared_run(run.config), round(tokens * len(steps)))
        tokens *= sharing.computed / sharing.tokens
    trained = sum(one.numel() for one in spec.model.model.parameters() if one.requires_grad)
    beside = _SECONDS_A_LAYER * len(spec.model.blocks) + _SECONDS_A_WEIGHT * trained * mesh.traits.is_host
    left = run.schedule.stop - run.progress.step
    seconds = left * (tokens * a_token + beside) + run.choices.evaluation_cost * a_token
    may_be_less = completions or run.config.training.stop_early
    return f"about {_in_words(seconds)}{' or less' if may_be_less else ''}, on an idle machine"


def _in_words(seconds: float) -> str:
    if seconds < 90:
        return f"{max(round(seconds, -1), 10):.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 5400 else f"{seconds / 3600:,.1f} h"
