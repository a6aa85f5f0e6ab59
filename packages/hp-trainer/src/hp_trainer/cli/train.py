"""`train`: train, resume if the folder holds a run, and export."""

import argparse
from functools import partial

from hp_base import InputError
from hp_trainer.app import App
from hp_trainer.cli.arguments import Parser, add_run_arguments, config_of, count, example_of, launch_ranks
from hp_trainer.cli.starting import starting
from hp_trainer.runtime.signals import OUT_OF_TIME, process_began

USAGE = "[CONFIG.yaml] [OPTIONS] [KEY=VALUE ...]"
EXAMPLE = "--model MODEL --data train.jsonl --out runs/a lora.rank=16 data.eval_fraction=0.1"


def add_arguments(parser: Parser) -> None:
    add_run_arguments(parser)
    parser.add_argument("--nproc", type=count, metavar="N", help="run on N devices of this machine")


def run(app: App, options: argparse.Namespace) -> int:
    config = config_of(app, options, trusted=True)
    if config.output_dir is None:
        raise InputError("output_dir is missing.\nGive --out, or set it in a config.")
    with starting("PyTorch, the data and the model"):
        if (status := launch_ranks(app, options)) is not None:
            return status
        from hp_kernels import build_ahead

        build_ahead(training=True)
        from hp_trainer.inference.example import show_before_and_after
        from hp_trainer.run.train import run_training

    example = example_of(app, options.example) if options.example else None
    result = run_training(
        config,
        app,
        began=process_began(),
        owns_process=True,
        show_model=partial(show_before_and_after, example, app) if example and example.prompt else None,
    )
    return {"interrupted": 128 + result.signal, "out of time": OUT_OF_TIME}.get(result.status, 0)
