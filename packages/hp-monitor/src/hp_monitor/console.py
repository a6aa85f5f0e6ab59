"""Shows progress as a bar on a terminal or in a notebook, and as plain lines elsewhere."""

import sys
from collections import deque
from statistics import fmean
from typing import Literal, TextIO

from tqdm import tqdm

from hp_base import shows_bars
from hp_monitor.sinks import Metrics, eval_loss_of, is_further_score

_STEPS_FOR_TIME_LEFT = 50
_OF_REWARDS = {"training/reward", "training/unscored_completions"}


class Console:
    """A sink that reports every `every` steps, with the means since the last report."""

    def __init__(
        self,
        total_steps: int,
        *,
        done: int = 0,
        every: int = 1,
        style: Literal["auto", "bar", "line", "megatron"] = "auto",
        stream: TextIO | None = None,
    ) -> None:
        self._total, self._every, self._stream = total_steps, every, stream or sys.stdout
        self._unreported: list[Metrics] = []
        self._seconds: deque[float] = deque(maxlen=_STEPS_FOR_TIME_LEFT)
        self._bar, self._style = None, style
        if style == "bar" or (style == "auto" and shows_bars(self._stream)):
            layout = "step {n_fmt}/{total_fmt} |{bar}| {desc}"
            self._bar = tqdm(
                total=total_steps,
                initial=done,
                file=self._stream,
                bar_format=layout,
                dynamic_ncols=self._stream.isatty(),
            )

    def write(self, step: int, metrics: Metrics) -> None:
        if "performance/step_time" in metrics:
            self._unreported.append(metrics)
            self._seconds.append(metrics["performance/step_time"])
            if step % self._every == 0 or step == self._total:
                self._report(step)
        if any(key.startswith("eval/") for key in metrics):
            others = [key for key in metrics if is_further_score(key)]
            scores = "".join(f"  {key.removeprefix('eval/')} {metrics[key]:.4g}" for key in others)
            loss = f" loss {metrics[eval_loss_of(metrics)]:.4f}" if "eval/loss" in metrics else ""
            self.say(f"step {step}/{self._total}  eval{loss}{scores}")

    def expect(self, total_steps: int) -> None:
        """Take a new estimate of the run's length."""
        self._total = total_steps
        if self._bar is not None:
            self._bar.total = total_steps

    def say(self, line: str) -> None:
        """Print without breaking the bar."""
        tqdm.write(line, file=self._stream)
        self._stream.flush()

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()

    def _report(self, step: int) -> None:
        steps, self._unreported = self._unreported, []
        if self._style == "megatron":
            self.say(_megatron_line(step, self._total, steps))
            return
        loss = f"loss {fmean(m['training/total_loss'] for m in steps):.4f}"
        # A policy's loss says little.
        if "training/completion_length" in steps[-1] and steps[-1].keys() & _OF_REWARDS:
            rewards = [m["training/reward"] for m in steps if "training/reward" in m]
            reward = f"reward {fmean(rewards):.4f}" if rewards else "no reward"
            loss = f"{reward}  length {fmean(m['training/completion_length'] for m in steps):.1f}"
        rate = sum(m["data/step_tokens"] for m in steps) / sum(m["performance/step_time"] for m in steps)
        left = tqdm.format_interval(fmean(self._seconds) * (self._total - step))
        pace = f"{rate:,.0f} tokens/s  {left} left"
        if self._bar is None:
            update = f"grad norm {steps[-1]['training/grad_norm']:.3f}  lr {steps[-1]['training/lr']:.2e}"
            self.say(f"step {step}/{self._total}  {loss}  {update}  {pace}")
        else:
            self._bar.n = step
            self._bar.set_description_str(f"{loss}  {pace}")


def _megatron_line(step: int, total: int, steps: list[Metrics]) -> str:
    """Format the steps since the last report as Megatron-LM's log line, for tools that parse it."""
    last, seconds = steps[-1], sum(m["performance/step_time"] for m in steps)
    busy = sum(m.get("performance/mfu", 0) * m["performance/step_time"] for m in steps)
    peak = last["memory/host_peak_rss_gb"]
    fields = {
        "consumed samples": f"{last['data/consumed_samples']:10.0f}",
        "consumed tokens": f"{last['data/consumed_tokens']:10.0f}",
        "elapsed time per iteration (ms)": f"{1000 * seconds / len(steps):.2f}",
        "tokens/s": f"{sum(m['data/step_tokens'] for m in steps) / seconds:.2f}",
        "mfu": f"{100 * busy / seconds:.2f}",
        "learning rate": f"{last['training/lr']:.6E}",
        "global batch size": f"{last['data/step_samples']:5.0f}",
        "lm loss": f"{fmean(m.get('training/lm_loss', m['training/total_loss']) for m in steps):.6E}",
        "grad norm": f"{last['training/grad_norm']:.3f}",
        "max_memory_allocated(GB)": f"{last.get('memory/device_max_allocated_gb', peak):.2f}",
        "max_memory_reserved(GB)": f"{last.get('memory/device_max_reserved_gb', peak):.2f}",
        "cpu_used_memory(GB)": f"{last['memory/host_used_gb']:.2f}",
        "cpu_available_memory(GB)": f"{last['memory/host_available_gb']:.2f}",
        "cpu_memory_usage(%)": f"{last['memory/host_percent']:.1f}",
    }
    return f" iteration {step:8d}/{total:8d} |" + "".join(
        f" {name}: {text} |" for name, text in fields.items()
    )
