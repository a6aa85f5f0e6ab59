"""`data`: show what would be trained on, without loading weights."""

import argparse
import json
import sys
from contextlib import redirect_stdout
from dataclasses import asdict
from datetime import date

from hp_base import InputError, note
from hp_trainer.app import App
from hp_trainer.cli.arguments import Parser, add_json_flag, add_run_arguments, config_of
from hp_trainer.cli.starting import starting

USAGE = "[CONFIG.yaml] [OPTIONS] [KEY=VALUE ...]"
EXAMPLE = "--model MODEL --data train.jsonl --show 3"


def add_arguments(parser: Parser) -> None:
    add_run_arguments(parser)
    parser.add_argument("--show", type=int, metavar="N", help="print N samples, with their targets marked")
    add_json_flag(parser)


def run(app: App, options: argparse.Namespace) -> int:
    config, show = config_of(app, options), options.show
    if show is not None and show < 0:
        raise InputError(f"--show {show} is below 0.\nGive the number of samples to show.")
    show = show and min(show, sys.maxsize)
    with starting("the tokenizer and the data", aside=options.json):
        from hp_data import Report
        from hp_trainer.choices.from_data import read_and_choose
        from hp_trainer.data.dataset import with_app_choices
        from hp_trainer.data.report import prefix_savings, print_choices, print_report

    stdout = sys.stdout
    with redirect_stdout(sys.stderr):
        with redirect_stdout(sys.stderr if options.json else stdout):
            config = with_app_choices(config, app)
        choices, data = read_and_choose(config, date.today(), app)
        config = choices.config
        cautions = app.algorithm(config).review(data.dataset) if app.algorithm else []
    report = Report(data.dataset, data.preprocessor.tokenizer)
    if options.json:
        for warning in report.warnings():
            note(warning)
        print(json.dumps(report.as_json(show or 0) | {"sharing": asdict(prefix_savings(report, config))}))
    else:
        print_report(report, config, "info", show, warn_on_stdout=True)
        print_choices(choices.lines, data.labels)
    for caution in cautions:
        note(caution)
    return 0
