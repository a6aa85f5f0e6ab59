"""The default run against a grid of rates and lengths, and against TRL's defaults.

uv run --group benchmark python tools/benchmarks/defaults.py DATA RESULTS.jsonl [--tasks NAME ...]

DATA is a folder with the files that tools/benchmarks/README.md names. A run that RESULTS has is not repeated.
"""

import argparse
import json
import sys
import tempfile
import time
from contextlib import redirect_stdout
from itertools import product
from pathlib import Path
from statistics import fmean, median
from typing import Any

import hp_post_train
import hp_trainer
from jobs import precision, python
from tasks import APART, FITTED, Rows, Task
from workloads import MODEL

TASKS = FITTED | APART
_RATES = {"loss": (5e-5, 1.5e-4, 4e-4), "reward_accuracy": (3e-5, 1e-4, 3e-4)}
_RATES["tool_call_match"] = _RATES["reward_accuracy"]
_OTHER_RATES, _LORA_FACTOR = (1e-4, 3e-4, 1e-3), 5


def _nested(keys: dict[str, Any]) -> dict[str, Any]:
    config: dict[str, Any] = {}
    for section, _, name, value in ((*key.partition("."), value) for key, value in keys.items()):
        config[section] = config.get(section, {}) | {name: value} if name else value
    return config


def _logprobs(model: str, rows: Rows, side: str) -> list[float]:
    trainer = hp_trainer.Trainer({"model": {"name_or_path": model}, "lora": {"rank": 1}})
    samples = trainer.encode([{"prompt": row["prompt"], "completion": row[side]} for row in rows])
    return [float(one.sum()) for one in trainer.logprobs(samples)]


def _score(task: Task, model: str, base: str, train: Rows, test: Rows) -> dict[str, float]:
    """Return the task's metric as `score`, where higher is better, and what else was measured."""
    if task.metric == "loss":
        trainer = hp_trainer.Trainer({"model": {"name_or_path": model}, "lora": {"rank": 1}})
        return {"score": -trainer.evaluate([trainer.encode(test)]).loss}
    if task.metric == "reward_accuracy":
        found = [_logprobs(name, test, side) for name in (model, base) for side in ("chosen", "rejected")]
        margins = [(a - c) - (b - d) for a, b, c, d in zip(*found, strict=True)]
        return {
            "score": fmean(0.5 if model == base else margin > 0 for margin in margins),
            "ranking_accuracy": fmean(a > b for a, b in zip(*found[:2], strict=True)),
            "chosen_logprob": fmean(found[0]),
        }
    keys = {"training.precision": precision(), "eval.metrics": [task.metric]}
    keys |= task.keys if not Path(model).with_name("run.json").exists() else {}
    if task.metric == "accuracy":
        keys["data.labels"] = sorted({row["completion"] for row in train})
    # A run has its labels' temperature. As a model, it is scored on all records, whichever it saw.
    is_run = task.metric == "accuracy" and Path(model).with_name("run.json").exists()
    name = Path(model).parent if is_run else model
    if task.metric == "exact_match":
        answers = hp_trainer.predict(name, test, **{"training.precision": precision()})
        return {
            "score": fmean(a["answer"].strip() == b["answer"] for a, b in zip(answers, test, strict=True))
        }
    found = hp_trainer.evaluate(name, test, base=False, **keys)
    others = {key: found[key] for key in ("calibration_error",) if key in found}
    return {"score": found["scores"][task.metric]["value"], **others}


def _train_by_trl(task: Task, model: str, rows: Rows, out: Path) -> None:
    is_dpo, file = task.metric == "reward_accuracy", out.with_name("records.json")
    file.write_text(json.dumps(rows))
    keys = [f"{key}={value}" for key, value in (task.keys | {"data.eval_fraction": 0}).items()]
    asked = ("data", "--model", model, "--data", file, "--json", "--show", 2 * len(rows), *keys)
    shown = python("-m", "hp_post_train" if is_dpo else "hp_text_sft", *asked)
    file.write_text(json.dumps(json.loads(shown)["samples"]))
    python(Path(__file__).with_name("trl_defaults_peer.py"), model, file, "dpo" if is_dpo else "sft", out)


def measure(data: Path, run: dict[str, Any]) -> dict[str, Any]:
    task, model = TASKS[run["task"]], run["model"]
    train, test = task.make(data)
    with tempfile.TemporaryDirectory() as scratch, redirect_stdout(sys.stderr):
        out, began, found = Path(scratch, "run"), time.monotonic(), dict[str, Any]()
        keys = {
            "output_dir": out,
            "model.name_or_path": model,
            "data.source": train,
            "lora.rank": run["rank"],
        }
        keys |= task.keys | {"metrics.tensorboard": False, "training.seed": run.get("seed", 42)}
        if run["kind"] == "grid":
            keys |= {"optimizer.lr": run["lr"], "training.epochs": run["epochs"], "data.eval_fraction": 0}
            keys["lr_scheduler.warmup_ratio"] = 0.05
        if run["kind"] == "trl":
            _train_by_trl(task, model, train, out)
        elif run["kind"] != "base":
            result = (hp_post_train if task.metric == "reward_accuracy" else hp_trainer).train(_nested(keys))
            notes = json.loads((out / "run.json").read_text())
            found = {"chosen": notes["chosen"], "steps": result.step, "exported": notes["exported_step"]}
            found["evaluations"] = [
                {k: v for k, v in row.items() if k.startswith(("eval/", "step"))}
                for row in result.history
                if "eval/loss" in row
            ]
        found["seconds"] = round(time.monotonic() - began)
        trained = {"base": model, "trl": str(out)}.get(run["kind"], str(out / "model"))
        return _score(task, trained, model, train, test) | found


def runs_of(name: str, options: argparse.Namespace) -> list[dict[str, Any]]:
    task, same = TASKS[name], {"task": name, "model": options.model, "rank": options.rank}
    rates = [rate * (_LORA_FACTOR if options.rank else 1) for rate in _RATES.get(task.metric, _OTHER_RATES)]
    grid = product(options.rates or rates, options.epochs or task.epochs)
    runs = [{"kind": "base", "rank": 0}, *([] if options.rank else [{"kind": "trl"}])]
    runs += [{"kind": "grid", "lr": round(rate, 9), "epochs": epochs} for rate, epochs in grid]
    runs += [{"kind": "default", "seed": seed} for seed in options.seeds]
    return [same | run for run in runs if run["kind"] in options.kinds]


def show(name: str, results: list[dict[str, Any]], options: argparse.Namespace) -> None:
    def of(kind: str) -> list[dict[str, Any]]:
        own = (one for one in results if (one["run"]["task"], one["run"]["model"]) == (name, options.model))
        return [
            one
            for one in own
            if one["run"]["kind"] == kind and (kind == "base" or one["run"]["rank"] == options.rank)
        ]

    print(f"{name} ({'fitted' if name in FITTED else 'apart'}), by {TASKS[name].metric}")
    grid = sorted(of("grid"), key=lambda one: (one["run"]["epochs"], one["run"]["lr"]))
    for one in [*of("base"), *of("trl"), *grid, *of("default")]:
        setting = " ".join(f"{k}={v}" for k, v in one["run"].items() if k in ("lr", "epochs", "seed"))
        print(f"  {one['run']['kind']:<8} {setting:<22} {one['score']:.3f}  {one['seconds']} s")
    if grid and of("base") and of("default"):
        base, ours = of("base")[0]["score"], median(one["score"] for one in of("default"))
        share = (ours - base) / (max(one["score"] for one in grid) - base)
        print(f"  the default has {share:.1%} of the best gain")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("results", type=Path)
    parser.add_argument("--tasks", nargs="+", choices=list(TASKS), default=list(TASKS))
    parser.add_argument("--kinds", nargs="*", default=["base", "trl", "grid", "default"])
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--rank", type=int, default=0)
    parser.add_argument("--rates", nargs="+", type=float)
    parser.add_argument("--epochs", nargs="+", type=int)
    parser.add_argument("--seeds", nargs="+", type=int, default=[42])
    options = parser.parse_args()
    options.results.touch()

    def results() -> list[dict[str, Any]]:
        return [json.loads(line) for line in options.results.read_text().splitlines()]

    for name in options.tasks:
        for run in runs_of(name, options):
            if run not in [one["run"] for one in results()]:
                line = json.dumps({"run": run} | measure(options.data, run))
                with options.results.open("a") as file:
                    print(line, file=file)
        show(name, results(), options)


if __name__ == "__main__":
    main()
