"""Graph mode against eager mode, on a model so small that overhead leads and on the speed workload.

uv run python tools/benchmarks/graph.py [ALPACA.json] [--only small]
"""

import argparse
import os
import statistics
import tempfile
from collections.abc import Mapping
from pathlib import Path

from hp_testkit.oracle import make_chats, write_chats
from hp_testkit.tiny import save_tiny
from jobs import check_same_job, fetched, run_app, show
from speed import WORKLOAD
from workloads import MODEL, write_alpaca


def compare(model: object, data: Path, settings: Mapping[str, object], rounds: int) -> None:
    eager, graph = [], []
    with tempfile.TemporaryDirectory() as cache:
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = cache
        for _ in range(rounds):
            graph.append(show("graph", run_app("hp_graph_train", model, data, settings)))
            eager.append(show("eager", run_app("hp_text_sft", model, data, settings)))
            check_same_job(graph[-1], eager[-1], "eager mode", 0.01)
    cold, cached = (run.seconds[0] - run.tokens[0] / run.rate for run in graph[:2])
    ratio = statistics.median(run.rate for run in graph) / statistics.median(run.rate for run in eager)
    print(
        f"medians: graph mode is {ratio:.2f} times as fast; capture and compile take {cold:.0f} s, and "
        f"{cached:.0f} s cached"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", nargs="?", type=Path, help="a JSON array of Alpaca records [made up]")
    parser.add_argument("--only", choices=["small", "real"])
    parser.add_argument("--rounds", type=int, default=2, choices=range(2, 10))
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        if options.only != "real":
            print("a Llama of 8 layers and width 32, 300 steps of 2 short records")
            model = save_tiny(Path(scratch, "small"), num_hidden_layers=8)
            data = write_chats(Path(scratch, "chats.jsonl"), make_chats(600))
            compare(model, data, {"training.global_batch_size": 2}, options.rounds)
        if options.only != "small":
            print(MODEL)
            compare(fetched(MODEL), write_alpaca(options.data, scratch), WORKLOAD, options.rounds)


if __name__ == "__main__":
    main()
