"""What one rank of 8, 64 and 1,024 does in a run, on torch's fake process group and fake tensors.

    python tools/benchmarks/scale.py FOLDER [--models dense moe] [--records long short] [--ranks 8 64 1024]

FOLDER gets about 1 GB of data, and sparse files of the models' sizes. docs/scaling.md has the method.
"""

import argparse
import hashlib
import io
import json
import multiprocessing
import os
import resource
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, redirect_stdout
from functools import partial
from itertools import accumulate
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.weak import WeakIdKeyDictionary
from transformers import AutoConfig
from transformers.core_model_loading import revert_weight_conversion

import hp_trainer
from hp_data.dataset.cache import TokenStore
from hp_mesh import Device, MeshContext
from hp_models import build_model
from hp_models.io.tensor_files import TensorFiles
from hp_parallel import ParallelConfig
from hp_parallel.checkpoint import SavePlanner
from hp_testkit.simulation import Counting, as_first_of
from hp_testkit.tiny import tiny_tokenizer
from hp_text_sft import APP
from hp_trainer._compat import FakeTensor, without_dispatch_modes
from hp_trainer.algorithm import SFT
from hp_trainer.checkpoint import tensors
from hp_trainer.data.loader import DataLoader
from hp_trainer.plan.fakes import MemoryTracker, fake_tensors
from hp_trainer.run import train
from hp_trainer.run.loop import Loop

COMMON = {"num_attention_heads": 64, "head_dim": 128, "max_position_embeddings": 32768, "dtype": "bfloat16"}
# Llama 3.3 70B, and Qwen3 235B-A22B.
MODELS: dict[str, dict[str, Any]] = {
    "dense": {"model_type": "llama", "vocab_size": 128256, "hidden_size": 8192, "num_hidden_layers": 80}
    | {"intermediate_size": 28672, "num_key_value_heads": 8},
    "moe": {"model_type": "qwen3_moe", "vocab_size": 151936, "hidden_size": 4096, "num_hidden_layers": 94}
    | {"moe_intermediate_size": 1536, "num_key_value_heads": 4, "num_experts": 128, "num_experts_per_tok": 8},
}
RECORDS = {"long": 2, "short": 64}  # on each rank
TOKENS, STEPS, MOST_RANKS = 8192, 2, 1024
FILE_BYTES, MB, GB = 4 << 30, 2**20, 2**30
COLUMNS = {
    "start-up, s": lambda n: f"{n['start seconds']:.0f}",
    "weights read, GB": lambda n: f"{n['start weights'] / GB:.2f}",
    "step, s": lambda n: f"{n['step seconds']:.1f}",
    "of which data, ms": lambda n: f"{1000 * n['step data seconds']:.0f}",
    "data read, kB": lambda n: f"{n['step data'] / 1024:,.0f}",
    "operators": lambda n: f"{n['step operators']:,}",
    "collectives": lambda n: f"{n['step collectives']:,}",
    "sent, GB": lambda n: f"{n['step sent'] / GB:,.0f}",
    "device, GB": lambda n: f"{n['device'] / GB:,.0f}",
    "host, GB": lambda n: f"{n['host'] / GB:.2f}",
    "save, s": lambda n: f"{n['save seconds']:.1f}",
    "saved, GB": lambda n: f"{n['save written'] / GB:,.1f}",
    "files": lambda n: f"{n['files']:,}",
}


def write_model(folder: Path, name: str, layers: int | None) -> None:
    """Write a model whose weights are holes. They lie as in the Hub's cache, whose names are their hashes."""
    config = AutoConfig.for_model(**COMMON | MODELS[name] | ({"num_hidden_layers": layers} if layers else {}))
    model, files, sizes = build_model(config), list[dict[str, Any]]([{}]), [0]
    for key, tensor in revert_weight_conversion(model, model.state_dict()).items():
        if sizes[-1] > FILE_BYTES:
            files.append({})
            sizes.append(0)
        span = [sizes[-1], sizes[-1] + 2 * tensor.numel()]
        files[-1][key], sizes[-1] = {"dtype": "BF16", "shape": tensor.shape, "data_offsets": span}, span[1]
    (folder / "blobs").mkdir(parents=True)
    for number, (entries, size) in enumerate(zip(files, sizes, strict=True)):
        header = json.dumps(entries).encode()
        header += b" " * (-len(header) % 8)
        blob = folder / "blobs" / hashlib.sha256(header).hexdigest()
        blob.write_bytes(len(header).to_bytes(8, "little") + header)
        os.truncate(blob, 8 + len(header) + size)
        (folder / f"model-{number}.safetensors").symlink_to(blob)
    places = {key: f"model-{number}.safetensors" for number, entries in enumerate(files) for key in entries}
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    config.save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)


def write_records(file: Path, each: int) -> None:
    """Write records of 0.5 to 1.5 times the mean length, whose second half is learned."""
    random, mean = np.random.default_rng(0), TOKENS // each
    with file.open("w") as stream:
        for length in random.integers(mean // 2, mean * 3 // 2 + 1, STEPS * MOST_RANKS * each):
            ids = random.integers(3, 256, length).tolist()
            print(
                json.dumps({"prompt_ids": ids[: length // 2], "completion_ids": ids[length // 2 :]}),
                file=stream,
            )


class Reading(TorchDispatchMode):
    """It stands in for the weights' files. They are mapped, so only what an operator takes is read."""

    def __init__(self, counts: Counter[str]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._counts, self._seen = counts, WeakIdKeyDictionary()

    def read(self, files: TensorFiles, key: str) -> torch.Tensor:
        tensor = torch.empty_like(files.meta_tensors[key], device="cpu")
        self._seen[tensor.untyped_storage()] = set()
        return tensor

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        for leaf in () if op.is_view or op.namespace == "prim" else tree_leaves(args):
            seen = self._seen.get(leaf.untyped_storage()) if isinstance(leaf, FakeTensor) else None
            if seen is not None and (part := (leaf.storage_offset(), leaf.shape)) not in seen:
                seen.add(part)
                self._counts["weights"] += leaf.nbytes
        return op(*args, **kwargs or {})


class Simulation:
    """It runs `hp_trainer.train` as rank 0, and divides what it counts among `start`, `step` and `save`."""

    def __init__(self) -> None:
        self._counting, self._stack = Counting(), ExitStack()
        self._counts, self._began = self._counting.counts, time.process_time()
        self._tracker = MemoryTracker()
        self.found: dict[str, float] = {}

    def run(self, config: dict[str, Any], ranks: int, whole_steps: bool) -> None:
        device = Device(torch.device("cpu"), "simulated", True, 1 << 50, 1 << 50)
        settings = {
            "hp_trainer.runtime.mesh.choose_device": lambda *_: device,
            "hp_trainer.run.train.check_room": lambda _: None,
            # As on accelerators.
            "hp_trainer.memory.auto.ParallelConfig": partial(ParallelConfig, fuse_on_cpu=False),
            "hp_parallel.data_parallel.gloo.MOST_RANKS": 0,
            "hp_mesh.norm._CPU_PIECE": 1 << 40,
            # These two need the other ranks' real answers.
            "hp_trainer.trainer.setup.check_parity": lambda *_: None,
            "hp_trainer.checkpoint.index.MOST_RANKS_IN_ONE": 0,
        }
        if whole_steps:
            settings["hp_trainer.data.loader.MOST_RANKS_READING_ALL"] = ranks
        with self._stack as stack, as_first_of(ranks), redirect_stdout(io.StringIO()):
            for name, value in settings.items():
                stack.enter_context(patch(name, value))
            self._wrap(train, "_train", self._faking)
            self._wrap(train, "Session", self._loading)
            self._wrap(Loop, "_step", self._step)
            self._wrap(MeshContext, "sum", self._sum)
            self._wrap(dist, "all_gather_object", self._objects)
            self._wrap(dist, "broadcast_object_list", self._objects)
            self._wrap(DataLoader, "records", self._timed)
            self._wrap(SFT, "prepare", self._timed)
            self._wrap(TokenStore, "samples", self._samples)
            self._wrap(tensors, "save", self._save)
            self._wrap(SavePlanner, "resolve_data", self._written)
            hp_trainer.train(config, app=APP)

    def _wrap(self, owner: object, name: str, around: Callable[..., Any]) -> None:
        inner = getattr(owner, name)
        self._stack.enter_context(patch.object(owner, name, lambda *a, **k: around(partial(inner, *a, **k))))

    def _close(self, phase: str) -> None:
        """Note all that was counted since the last phase as this one's."""
        now = time.process_time()
        self.found |= {
            f"{phase} {name}": n for name, n in {**self._counts, "seconds": now - self._began}.items()
        }
        self._counts.clear()
        self._began = now

    def _faking(self, call: Callable[[], Any]) -> Any:
        with fake_tensors(on_cpu=False) as self._tracker:
            return call()

    def _loading(self, call: Callable[[], Any]) -> Any:
        with Reading(self._counts) as files, patch.object(TensorFiles, "read", lambda *a: files.read(*a)):
            return call()

    def _step(self, call: "partial[Any]") -> Any:
        self._close("start" if call.args[1].step.number == 1 else "first step")
        self._first_event = len(self._tracker.events)
        with self._counting:
            return call()

    def _save(self, call: "partial[Any]") -> None:
        """The last step ends with the save."""
        self._close("step")
        self.found["device"] = max(list(accumulate(_changes(self._tracker)))[self._first_event :])
        self.found["host"] = 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        call()
        self._close("save")
        self.found["files"] = len(list(call.args[0].path.glob("__0[_.]*")))

    def _sum(self, call: "partial[Any]") -> dict[str, torch.Tensor]:
        """The run reads its votes here, which must not be faked along with the losses."""
        call()
        return {
            k: torch.ones(v.shape) if isinstance(v, FakeTensor) else v.float()
            for k, v in call.args[1].items()
        }

    def _objects(self, call: Callable[[], Any]) -> Any:
        """Pickles travel in real tensors."""
        self._counts["collectives"] += 1
        with without_dispatch_modes():
            return call()

    def _timed(self, call: Callable[[], Any]) -> Any:
        began, result = time.process_time(), call()
        self._counts["data seconds"] += time.process_time() - began  # type: ignore[assignment]
        return result

    def _samples(self, call: Callable[[], Any]) -> Any:
        samples = call()
        self._counts["data"] += sum(one.input_ids.nbytes + one.weights.nbytes for one in samples)
        return samples

    def _written(self, call: Callable[[], torch.Tensor]) -> torch.Tensor:
        self._counts["written"] += call().nbytes
        return torch.zeros(1)


def _changes(tracker: MemoryTracker) -> Iterator[int]:
    sizes = Counter[int]()
    for block, size in tracker.events:
        yield size - sizes[block]
        sizes[block] = size


def measure(model: Path, data: Path, records: int, ranks: int, whole_steps: bool) -> dict[str, float]:
    with tempfile.TemporaryDirectory(dir=data.parent) as out:
        config = {
            "output_dir": out,
            "model": {"name_or_path": model, "activation_checkpointing": "full"},
            "data": {"source": data, "max_seq_len": TOKENS, "eval_fraction": 0},
            "training": {"global_batch_size": records * ranks, "train_iters": STEPS, "precision": "bf16"}
            | {"micro_batch_tokens": 2 * TOKENS},
            "optimizer": {"lr": 1e-5},
            "accelerator": {"ep_size": 8 if "moe" in model.name else 1},
            "fsdp_config": {"reshard_after_forward": True, "reduce_once": False},
            "checkpoint": {"export": False},
            "eval": {"metrics": []},
            "metrics": {"peak_tflops": 312, "tensorboard": False},
        }
        (simulation := Simulation()).run(config, ranks, whole_steps)
    return simulation.found


def tokenize(model: Path, data: Path) -> None:
    words = ["data", "--model", str(model), "--data", str(data), f"data.max_seq_len={TOKENS}"]
    with redirect_stdout(io.StringIO()):
        assert hp_trainer.main(APP, words) == 0


def apart(function: Callable[..., Any], *arguments: Any) -> Any:
    """Call it in a new process, whose memory and caches are its own."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["hp_testkit.simulation", "hp_trainer.run.train", "hp_trainer.plan.fakes"])
    with ProcessPoolExecutor(1, context) as pool:
        return pool.submit(function, *arguments).result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--records", nargs="+", choices=RECORDS, default=list(RECORDS))
    parser.add_argument("--ranks", nargs="+", type=int, default=[8, 64, MOST_RANKS])
    parser.add_argument("--layers", type=int, help="fewer layers, for a quick look")
    parser.add_argument("--whole-steps", action="store_true", help="read them on every rank, as DPO does")
    given = parser.parse_args()
    os.environ["HP_CACHE"] = str((folder := given.folder.absolute()) / "cache")
    print("| model | records | ranks |", " | ".join(COLUMNS), "|\n|" + " --- |" * (3 + len(COLUMNS)))
    for name in given.models:
        if not (model := folder / f"{name}{given.layers or ''}").exists():
            write_model(model, name, given.layers)
        for kind in given.records:
            if not (data := folder / f"{kind}.jsonl").exists():
                write_records(data, RECORDS[kind])
            apart(tokenize, model, data)
            for ranks in given.ranks:
                found = apart(measure, model, data, RECORDS[kind], ranks, given.whole_steps)
                cells = (show(found) for show in COLUMNS.values())
                print(f"| {name} | {kind} | {ranks:,} |", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    main()
