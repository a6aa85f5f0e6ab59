"""The checks of prove.py. Each raises if it fails, and returns a remark. A new feature adds its own here."""

import io
import json
import os
from collections.abc import Callable
from contextlib import redirect_stdout
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch

import gpu
import hp_text_sft
import hp_trainer
from gpu_peer import SETTINGS, write_model
from hp_testkit import oracle
from hp_testkit.tiny import save_tiny

# Large enough for the fused head, with an odd vocabulary.
WIDE = {"vocab_size": 4099, "hidden_size": 64, "intermediate_size": 96}
LORA, BITSANDBYTES = ("lora.rank=16",), ("bitsandbytes",)
NF4 = (*LORA, "model.quantization=nf4")
LONG_RECORDS = ("model.activation_checkpointing=offload", "model.mlp_chunk_tokens=32")
LEAN = ("optimizer.name=adamw_8bit", "training.master_weights=bf16")
TWO_RANKS = {
    "fsdp": (),
    "tp": ("accelerator.tp_size=2",),
    # torch warns that its looped schedules can deadlock on one communicator.
    "interleaved": ("accelerator.pp_size=2", "accelerator.pp_schedule=interleaved"),
}
PLAN_TOLERANCE, SAMPLER_TOLERANCE = 0.15, 0.05


class Check(NamedTuple):
    name: str
    run: Callable[[Path], str]
    needs: tuple[str, ...] = ()  # modules
    devices: int = 1
    alone: bool = False  # whether it measures, and so needs the machine to itself
    most_seconds: int = 240


def command(*words: object, app: Any = hp_text_sft.APP) -> str:
    with redirect_stdout(said := io.StringIO()):
        status = hp_trainer.main(app, list(map(str, words)))
    print(said.getvalue())
    if status:
        raise RuntimeError(f"{words[0]} ended with status {status}")
    return said.getvalue()


def job(folder: Path, family: str, **changes: int) -> list[object]:
    data = oracle.write_chats(folder / "chats.jsonl", oracle.make_chats(24))
    model = save_tiny(folder / "model", family, **WIDE, **changes)
    return ["--model", model, "--data", data, "training.precision=bf16"]


def _verified(*words: object, app: Any = hp_text_sft.APP) -> str:
    found = json.loads(command("verify", "--precision=bf16", "--json", *words, app=app))
    return f"the worst gradient is off by {found['max_relative_error']:.1e}, of {found['error_limit']:.1e}"


def verify(family: str, keys: tuple[str, ...], folder: Path) -> str:
    return _verified(*job(folder, family), *keys)


def verify_vision(keys: tuple[str, ...], folder: Path) -> str:
    import hp_vlm_sft
    from hp_testkit import vision

    model = vision.save_tiny_vlm(folder / "model", "qwen2_5_vl")
    data, _ = vision.write_mixed_records(folder, video=False)
    return _verified("--model", model, "--data", data, *keys, app=hp_vlm_sft.APP)


def train_on_two(keys: tuple[str, ...], folder: Path) -> str:
    words = [*job(folder, "llama", num_hidden_layers=4), "training.micro_batch_tokens=128"]
    command("train", *words, "--out", folder / "one")
    command("train", *words, *keys, "--nproc=2", "--out", folder / "two")
    return _same_losses(folder / "two", folder / "one", 5e-3)


def resume(keys: tuple[str, ...], folder: Path) -> str:
    """The first save is in the background, and the last one blocks."""
    words = ["train", *job(folder, "llama"), *keys, "checkpoint.every_steps=1", "optimizer.lr=3e-3"]
    command(*words, "--out", folder / "whole")
    command(*words, "--out", folder / "parts", "training.stop_at_step=1")
    command(*words, "--out", folder / "parts")
    # A GPU's attention adds in any order.
    return _same_losses(folder / "parts", folder / "whole", 1e-3)


def fp16(folder: Path) -> str:
    words = ["train", *job(folder, "llama"), "optimizer.lr=1e-3"]
    for precision in ("fp16", "fp32"):
        command(*words, f"training.precision={precision}", "--out", folder / precision)
    return _same_losses(folder / "fp16", folder / "fp32", 2e-3)


def sample(family: str, keys: dict[str, Any], folder: Path) -> str:
    """A fall back on `generate` warns, which fails the check."""
    model = {"name_or_path": save_tiny(folder / "model", family, **WIDE)}
    trainer = hp_trainer.Trainer({"model": model, "training": {"precision": "bf16"}} | keys)
    drawn = [one for some in trainer.sample(["Hi", "What comes next?"], 3, 16) for one in some]
    samples = trainer.encode([{"prompt_ids": c.prompt_ids, "completion_ids": c.token_ids} for c in drawn])
    own = torch.tensor([value for one in drawn for value in one.logprobs])
    gap = (own - torch.cat(trainer.logprobs(samples))).abs().mean()
    remark = f"the sampler's log-probabilities are {gap:.1e} from the trainer's"
    if not gap < SAMPLER_TOLERANCE:
        raise RuntimeError(remark)
    return remark


def _same_losses(run: Path, other: Path, tolerance: float) -> str:
    found, expected = (torch.tensor(oracle.read_run(one).losses) for one in (run, other))
    torch.testing.assert_close(found, expected, rtol=tolerance, atol=0)
    return f"the losses differ by at most {(found / expected - 1).abs().max():.1e}"


def _small() -> gpu.Workload:
    return gpu.WORKLOADS["small-lora" if torch.cuda.is_available() else "tiny-lora"]


def plan(folder: Path) -> str:
    """`plan` counts uncompiled blocks, so on a GPU this is a run whose blocks are not compiled."""
    write_model(_small(), folder / "model")
    words = ["--model", folder / "model", "--data", gpu.write_chats(_small(), folder / "chats.jsonl"), *LORA]
    words += ["model.activation_checkpointing=offload", "training.train_iters=2", "checkpoint.export=false"]
    answer, on_gpu = json.loads(command("plan", "--json", *words)), torch.cuda.is_available()
    if on_gpu:
        torch.cuda.reset_peak_memory_stats()
    command("train", *words, *answer["overrides"], "--out", folder / "run")
    last = oracle.read_metrics(folder / "run")[-1]
    planned = answer["peak_memory_gb"]
    measured = last["memory/device_max_allocated_gb" if on_gpu else "memory/host_peak_rss_gb"]
    remark = f"{planned:.2f} GB were planned, and {measured:.2f} GB measured"
    # On a GPU, plan counts on no fused head, so it may be further above the peak than below it.
    if not 1 - PLAN_TOLERANCE <= planned / measured <= (2 if on_gpu else 1 + PLAN_TOLERANCE):
        raise RuntimeError(remark)
    return remark


def speed(name: str | None, settings: tuple[str, ...], folder: Path) -> str:
    os.environ["CUDA_VISIBLE_DEVICES"] = os.environ.get("CUDA_VISIBLE_DEVICES", "0").partition(",")[0]
    return gpu.compare(gpu.WORKLOADS[name] if name else _small(), gpu.PEER, list(settings), 1, folder)


def checks(*, long: bool) -> list[Check]:
    if long:
        return [
            Check(name, partial(speed, name, SETTINGS), alone=True, most_seconds=3600) for name in gpu.LONG
        ]
    kernels = ("fla",) if torch.cuda.is_available() else ()
    return [
        Check("dense", partial(verify, "llama", ())),
        Check("dense-lora", partial(verify, "qwen3", LORA)),
        Check("dense-nf4", partial(verify, "mistral", NF4), BITSANDBYTES),
        Check("moe", partial(verify, "qwen3_moe", ())),
        Check("moe-nf4", partial(verify, "qwen3_moe", (*NF4, "lora.experts=true")), BITSANDBYTES),
        Check("hybrid-lora", partial(verify, "qwen3_5_text", LORA), kernels),
        Check("hybrid-nf4", partial(verify, "lfm2", NF4), BITSANDBYTES),
        Check("vision-lora", partial(verify_vision, LORA), ("av", "torchvision")),
        Check("vision-nf4", partial(verify_vision, NF4), ("av", "torchvision", *BITSANDBYTES)),
        Check("long-records", partial(verify, "qwen2", (*LORA, *LONG_RECORDS))),
        Check("resume", partial(resume, ())),
        Check("resume-lean", partial(resume, LEAN), BITSANDBYTES),
        Check("fp16", fp16),
        Check("sample", partial(sample, "gemma2", {"lora": {"rank": 16}})),
        Check("sample-hybrid", partial(sample, "qwen3_5_text", {}), kernels),
        *(
            Check(name, partial(train_on_two, keys), devices=2)
            for name, keys in TWO_RANKS.items()
            if torch.cuda.is_available()
        ),
        Check("plan", plan, alone=True, most_seconds=120),
        Check("speed", partial(speed, None, ("eager",)), alone=True),
    ]
