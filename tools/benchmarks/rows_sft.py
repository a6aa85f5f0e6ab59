"""The scoreboard's rows for supervised training: kinds of data and of model, graph mode, and layouts."""

import json
import os
import random
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cache, partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

import trl_peer
import unsloth_peer
import video_peer
from contests import Bench, Contest, Row
from hp_testkit.vision import FPS, picture, write_video
from jobs import LOSS_TOLERANCE, Run, check_same_job, fetched, precision, run_app, run_peer, samples_of
from words import sentences, turns
from workloads import random_qwen3_5, short_moe, wide_llama

ALPACA = "alpaca_en_demo.json"
VLM, _UNQUANTIZED = "HuggingFaceTB/SmolVLM-256M-Instruct", "hp unquantized"
_VIDEO_MODEL, _FRAMES = "HuggingFaceTB/SmolVLM2-256M-Video-Instruct", 4
_LONG_TOKENS, _SYSTEM_TOKENS, _RECORDS_ON_RANKS = 8000, 600, 32

Records = Callable[[Bench, int], list[Any]]


@dataclass(frozen=True)
class _Job:
    bench: Bench
    model: str
    data: Path
    steps: int
    batch: int
    settings: Mapping[str, object] = field(default_factory=dict)  # hp's keys that define the job
    module: str = "hp_text_sft"

    @classmethod
    def of(
        cls,
        bench: Bench,
        records: Records,
        steps: int = trl_peer.STEPS,
        batch: int = trl_peer.BATCH,
        least: int = 1,
    ) -> "_Job":
        steps, batch = max(bench.steps(steps), least), batch * bench.scale
        return cls(bench, bench.model, bench.write(records(bench, steps * batch)), steps, batch)

    def ours(self, further: Mapping[str, object] = {}, ranks: int = 1) -> Run:
        usual = {"optimizer.lr": trl_peer.LR, "training.max_grad_norm": trl_peer.CLIP}
        settings = {**usual, "training.global_batch_size": self.batch, **self.settings, **further}
        return run_app(self.module, self.model, self.data, settings, ranks)

    def peers(self, of_trl: Iterable[str] = trl_peer.SETTINGS) -> dict[str, Callable[[], Run]]:
        sizes = (precision(), self.steps, self.batch, self.settings.get("lora.rank", 0))
        data, has_images = cache(self._for_peers), self.module == "hp_vlm_sft"

        def trl(setting: str) -> Run:
            return run_peer(
                trl_peer.__file__, self.model, self.data if has_images else data(), setting, *sizes
            )

        def unsloth(executable: str) -> Run:
            nf4 = int("model.quantization" in self.settings)
            return run_peer(unsloth_peer.__file__, self.model, data(), *sizes, nf4, executable=executable)

        peers: dict[str, Callable[[], Run]] = {f"TRL {one}": partial(trl, one) for one in of_trl}
        if self.bench.unsloth and not has_images:
            peers["Unsloth"] = partial(unsloth, self.bench.unsloth)
        return peers

    def _for_peers(self) -> Path:
        """Write hp's tokens and targets, since a peer would render or mask some records otherwise."""
        rows = map(trl_peer.with_labels, samples_of("hp_text_sft", self.model, self.data, self.settings))
        return self.bench.write(rows, "tokens.json")


def _alpaca(bench: Bench, count: int) -> list[Any]:
    return bench.draw(ALPACA, count)


def _text_of(bench: Bench, draw: random.Random, tokens: int) -> str:
    tokenizer = _tokenizer(bench.model)
    return str(tokenizer.decode(tokenizer.encode(sentences(draw, tokens))[:tokens]))


@cache
def _tokenizer(model: str) -> Any:
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(model)


def _with_one_system_prompt(bench: Bench, count: int) -> list[Any]:
    draw, exchange = random.Random(bench.seed), (("user", 8, 20), ("assistant", 15, 45))
    system = {"role": "system", "content": _text_of(bench, draw, _SYSTEM_TOKENS)}
    return [{"messages": [system, *turns(draw, exchange)]} for _ in range(count)]


def _long(bench: Bench, count: int) -> list[Any]:
    draw = random.Random(bench.seed)
    return [{"text": _text_of(bench, draw, _LONG_TOKENS)} for _ in range(count)]


def _described(kind: str, make: Callable[[Path, int], Path], bench: Bench, count: int) -> list[Any]:
    records = enumerate(bench.draw(ALPACA, count, lambda one: 150 < len(one["output"]) < 700))
    return [record | {kind: str(make(bench.scratch, number))} for number, record in records]


def write_picture(folder: Path, number: int) -> Path:
    picture(640, 480, number).save(file := folder / f"{number}.jpg")
    return file


def _clip(folder: Path, number: int) -> Path:
    frames = [picture(640, 480, _FRAMES * number + at) for at in range(_FRAMES)]
    # transformers needs a container that states its number of frames.
    return write_video(folder / f"{number}.mp4", frames, "mpeg4")


def _against_peers(job: _Job, **changes: Any) -> Contest:
    job = replace(job, **changes)
    return Contest(job.ours, job.peers())


def _qlora(bench: Bench) -> Contest:
    def check(ours: Run, peer: Run, name: str) -> None:
        # Unquantized weights are another model, with other losses.
        check_same_job(ours, peer, name, 1 if name == _UNQUANTIZED else LOSS_TOLERANCE)

    job = replace(_Job.of(bench, _alpaca), settings={"lora.rank": 16, "model.quantization": "nf4"})
    peers = job.peers(of_trl=()) or {_UNQUANTIZED: partial(job.ours, {"model.quantization": "none"})}
    return Contest(job.ours, peers, check)


def _chats(bench: Bench) -> Contest:
    job = _Job.of(bench, lambda _, count: bench.draw("glaive_toolcall_en_demo.json", count), batch=4)
    return _against_peers(job, settings={"data.tool_format": "hermes"})


def _images(bench: Bench) -> Contest:
    settings = {"data.processor.do_image_splitting": "false"}
    job = _Job.of(bench, partial(_described, "image", write_picture), 3)
    return _against_peers(job, model=fetched(VLM), settings=settings, module="hp_vlm_sft")


def _video(bench: Bench) -> Contest:
    job = _Job.of(bench, partial(_described, "video", _clip), 3, 2)
    # At this rate, the processor takes every frame.
    settings = {"data.processor.video_processor.fps": FPS}
    job = replace(job, model=fetched(_VIDEO_MODEL), settings=settings, module="hp_vlm_sft")

    def plain() -> Run:
        samples = samples_of(job.module, job.model, job.data, settings)
        pairs = zip(map(trl_peer.with_labels, samples), json.loads(job.data.read_text()), strict=True)
        rows = bench.write((row | {"video": record["video"]} for row, record in pairs), "tokens.json")
        return run_peer(video_peer.__file__, job.model, rows, precision(), job.batch)

    return Contest(job.ours, {"a plain loop": plain})


def _graph(bench: Bench) -> Contest:
    """The first round traces with a cold cache, and the others with a warm one."""
    job = _Job.of(bench, _alpaca, least=2)  # Tracing takes as long for any input.

    def ours() -> Run:
        caches = {name: str(bench.scratch / name) for name in ("HP_CACHE", "TORCHINDUCTOR_CACHE_DIR")}
        with patch.dict(os.environ, caches):
            return replace(job, module="hp_graph_train").ours()

    return Contest(ours, {"hp eager": job.ours, **job.peers(of_trl=())})


def _on_two_ranks(axis: str | None, model: Callable[[Bench], str], bench: Bench) -> Contest:
    job = replace(_Job.of(bench, _alpaca, 3, _RECORDS_ON_RANKS), model=model(bench))

    def run(ranks: int) -> Run:
        with patch.dict(os.environ, OMP_NUM_THREADS="1"):
            return job.ours({f"accelerator.{axis}_size": ranks} if axis else {}, ranks)

    return Contest(partial(run, 2), {"one rank": partial(run, 1)})


ROWS: dict[str, Row] = {
    "sft": lambda bench: _against_peers(_Job.of(bench, _alpaca)),
    "lora": lambda bench: _against_peers(_Job.of(bench, _alpaca), settings={"lora.rank": 16}),
    "qlora": _qlora,
    "chats": _chats,
    "prefix": lambda bench: _against_peers(_Job.of(bench, _with_one_system_prompt, 3)),
    "long": lambda bench: _against_peers(_Job.of(bench, _long, 2, 1), settings={"data.max_seq_len": 8192}),
    "moe": lambda bench: _against_peers(_Job.of(bench, _alpaca), model=short_moe(bench.kept)),
    "hybrid": lambda bench: _against_peers(
        _Job.of(bench, _alpaca, 3), model=random_qwen3_5(bench.model, bench.kept)
    ),
    "images": _images,
    "video": _video,
    "graph": _graph,
    "fsdp": partial(_on_two_ranks, None, lambda bench: bench.model),
    "pp": partial(_on_two_ranks, "pp", lambda bench: bench.model),
    "cp": partial(_on_two_ranks, "cp", lambda bench: bench.model),
    "tp": partial(_on_two_ranks, "tp", lambda bench: wide_llama(bench.model, bench.kept)),
    "ep": partial(_on_two_ranks, "ep", lambda bench: short_moe(bench.kept)),
}
