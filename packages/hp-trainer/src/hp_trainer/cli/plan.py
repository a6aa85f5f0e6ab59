"""`plan`: say what fits and which layout to use, without loading weights."""

import argparse

from hp_trainer.app import App
from hp_trainer.cli.arguments import Parser, add_json_flag, add_run_arguments, config_of, count, size_in_bytes
from hp_trainer.cli.starting import starting

USAGE = "[CONFIG.yaml] [OPTIONS] [KEY=VALUE ...]"
EXAMPLE = "--model MODEL --data train.jsonl --devices 8 --device-memory 80GB"
_NETWORK = 320


def add_arguments(parser: Parser) -> None:
    add_run_arguments(parser)
    parser.add_argument("--devices", type=count, metavar="N", help="the number of devices")
    parser.add_argument(
        "--device-memory", type=size_in_bytes, metavar="SIZE", help="plan for GPUs of this size, such as 24GB"
    )
    parser.add_argument(
        "--network",
        type=count,
        default=_NETWORK,
        metavar="GBIT",
        help=f"the Gbit/s that each device sends to other nodes (default: {_NETWORK})",
    )
    add_json_flag(parser)


def run(app: App, options: argparse.Namespace) -> int:
    config = config_of(app, options)
    with starting("PyTorch, the data and the model's shapes", aside=options.json):
        from hp_trainer.plan.report import show_plan

    devices, memory, network = options.devices, options.device_memory, options.network * 1e9 / 8
    show_plan(config, app, devices=devices, memory=memory, network=network, as_json=options.json)
    return 0
