"""The checks. Each raises if it fails, and returns a remark. A new feature adds its own here."""

import importlib
import io
import json
from contextlib import redirect_stdout
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch.nn.modules.module import register_module_forward_pre_hook
from transformers import GenerationMixin

import hp_trainer
from hp_mesh import choose_device
from hp_text_sft.doctor import speed
from hp_text_sft.doctor.running import Check
from hp_text_sft.doctor.samples import write_model, write_records, write_vision_model

_LORA, _BITSANDBYTES = (f"lora.rank={speed.RANK}",), ("bitsandbytes",)
_NF4 = (*_LORA, "model.quantization=nf4")
_LONG_RECORDS = (*_LORA, "model.activation_checkpointing=offload", "model.mlp_chunk_tokens=32")
_LEAN = ("optimizer.name=adamw_8bit", "training.master_weights=bf16")
_TWO_RANKS = {
    "fsdp": (),
    "tp": ("accelerator.tp_size=2",),
    # torch warns that its looped schedules can deadlock on one communicator.
    "interleaved": ("accelerator.pp_size=2", "accelerator.pp_schedule=interleaved"),
}
_PLAN_TOLERANCE, _SAMPLER_TOLERANCE, _FP16_TOLERANCE, _NORM_TOLERANCE = 0.15, 0.05, 2e-3, 0.05
_TEXT, _VISION, _POST = "hp_text_sft", "hp_vlm_sft", "hp_post_train"


def all_checks() -> list[Check]:
    return [
        Check("dense", partial(_text, "llama", ())),
        Check("dense-lora", partial(_text, "qwen3", _LORA)),
        Check("dense-nf4", partial(_text, "mistral", _NF4), _BITSANDBYTES),
        Check("moe", partial(_text, "qwen3_moe", ())),
        Check("moe-nf4", partial(_text, "qwen3_moe", (*_NF4, "lora.experts=true")), _BITSANDBYTES),
        Check("hybrid-lora", partial(_text, "qwen3_5_text", _LORA)),
        Check("hybrid-nf4", partial(_text, "lfm2", _NF4), _BITSANDBYTES),
        Check("vision-lora", partial(_vision, _LORA), (_VISION,)),
        Check("vision-nf4", partial(_vision, _NF4), (_VISION, *_BITSANDBYTES)),
        Check("dpo", _dpo, (_POST,)),
        Check("long-records", partial(_text, "qwen2", _LONG_RECORDS)),
        Check("resume", partial(_resume, ())),
        Check("resume-lean", partial(_resume, _LEAN), _BITSANDBYTES),
        Check("fp16", _fp16),
        Check("sample", partial(_sample, "gemma3_text", {"lora": {"rank": speed.RANK}})),
        Check("sample-hybrid", partial(_sample, "qwen3_5_text", {})),
        *(Check(name, partial(_on_two_gpus, keys), gpus=2) for name, keys in _TWO_RANKS.items()),
        Check("plan", _plan, alone=True),
        Check("speed", speed.compare, alone=True),
    ]


def _command(*words: object, app: str = _TEXT) -> str:
    """The other apps are optional, and found by their modules' names."""
    with redirect_stdout(said := io.StringIO()):
        status = hp_trainer.main(importlib.import_module(app).APP, list(map(str, words)))
    print(said.getvalue())
    if status:
        raise RuntimeError(f"{words[0]} ended with status {status}")
    return said.getvalue()


def _precision() -> str:
    """Return the 16-bit type that this device trains in."""
    return "fp16" if choose_device().fast_dtype == torch.float16 else "bf16"


def _job(folder: Path, family: str, **changes: int) -> list[object]:
    model, data = write_model(folder, family, **changes), write_records(folder)
    keys = ("training.epochs=1", "data.eval_fraction=0", f"training.precision={_precision()}")
    return ["--model", model, "--data", data, *keys]


def _exact(folder: Path, *words: object, app: str = _TEXT) -> str:
    """`verify` has no fp16, so a run in that is compared with one in the verified fp32."""
    precision = "bf16" if _precision() == "bf16" else "fp32"
    found = json.loads(_command("verify", f"--precision={precision}", "--json", *words, app=app))
    remark = f"the worst gradient is off by {found['max_relative_error']:.1e}, of {found['error_limit']:.1e}"
    return remark if precision == "bf16" else f"{remark}; in fp16 {_fp16_like_fp32(folder, *words, app=app)}"


def _text(family: str, keys: tuple[str, ...], folder: Path) -> str:
    return _exact(folder, *_job(folder, family), *keys)


def _vision(keys: tuple[str, ...], folder: Path) -> str:
    model, data = write_vision_model(folder), write_records(folder, images=True)
    return _exact(folder, "--model", model, "--data", data, *keys, app=_VISION)


def _dpo(folder: Path) -> str:
    model, data = write_model(folder, "mistral"), write_records(folder, answers=("chosen", "rejected"))
    return _exact(folder, "--model", model, "--data", data, "method=dpo", *_LORA, app=_POST)


def _on_two_gpus(keys: tuple[str, ...], folder: Path) -> str:
    words = [
        *_job(folder, "llama", num_hidden_layers=4),
        "training.micro_batch_tokens=128",
        "optimizer.lr=3e-3",
    ]
    _command("train", *words, "--out", folder / "one")
    _command("train", *words, *keys, "--nproc=2", "--out", folder / "two")
    return _same_losses(folder / "two", folder / "one", 5e-3)


def _resume(keys: tuple[str, ...], folder: Path) -> str:
    """The first save is in the background, and the last one blocks."""
    words = ["train", *_job(folder, "llama"), "checkpoint.every_steps=1", "optimizer.lr=3e-3"]
    # Masters in bf16 go only with bf16.
    words += [key for key in keys if _precision() == "bf16" or not key.endswith("bf16")]
    _command(*words, "--out", folder / "whole")
    _command(*words, "--out", folder / "parts", "training.stop_at_step=1")
    _command(*words, "--out", folder / "parts")
    # A GPU's attention adds in any order.
    return _same_losses(folder / "parts", folder / "whole", 1e-3)


def _fp16(folder: Path) -> str:
    return _fp16_like_fp32(folder, *_job(folder, "llama"))


def _fp16_like_fp32(folder: Path, *words: object, app: str = _TEXT) -> str:
    for precision in ("fp16", "fp32"):
        own = "optimizer.lr=1e-3", f"training.precision={precision}", "--out", folder / precision
        _command("train", *words, *own, app=app)
    return _same_losses(folder / "fp16", folder / "fp32", _FP16_TOLERANCE)


def _sample(family: str, keys: dict[str, Any], folder: Path) -> str:
    model = {"name_or_path": write_model(folder, family)}
    trainer = hp_trainer.Trainer({"model": model, "training": {"precision": _precision()}} | keys)
    sample = partial(trainer.sample, ["Hi", "What comes next?"], 3, 16)
    sample()  # This captures the step, and a replay calls no module.
    called = list[bool]()
    with register_module_forward_pre_hook(lambda one, _: called.append(isinstance(one, GenerationMixin))):
        drawn = [one for some in sample() for one in some]
    replayed = sum(called) < max(len(one.token_ids) for one in drawn)
    samples = trainer.encode([{"prompt_ids": c.prompt_ids, "completion_ids": c.token_ids} for c in drawn])
    own = torch.tensor([value for one in drawn for value in one.logprobs])
    gap = (own - torch.cat(trainer.logprobs(samples))).abs().mean()
    remark = f"the sampler's log-probabilities are {gap:.1e} from the trainer's"
    if not gap < _SAMPLER_TOLERANCE:
        raise RuntimeError(remark)
    return f"{remark}, and its step {'is replayed' if replayed else 'runs through Python'}"


def _metrics(run: Path, key: str) -> list[float]:
    lines = map(json.loads, (run / "metrics.jsonl").read_text().splitlines())
    return [line[key] for line in lines if line["step"] and key in line]


def _same_losses(run: Path, other: Path, tolerance: float) -> str:
    """Adam hides a gradient of the wrong scale, so the norms are compared too."""
    for key, allowed in (("training/grad_norm", _NORM_TOLERANCE), ("training/total_loss", tolerance)):
        found, expected = (torch.tensor(_metrics(one, key)) for one in (run, other))
        torch.testing.assert_close(found, expected, rtol=allowed, atol=0)
    return f"the losses differ by at most {(found / expected - 1).abs().max():.1e}"


def _plan(folder: Path) -> str:
    """`plan` counts uncompiled blocks, so this is a run whose blocks are not compiled."""
    model, data = speed.write_job(folder, device := choose_device())
    words = ["--model", model, "--data", data, *_LORA, "model.activation_checkpointing=offload"]
    words += ["training.epochs=null", "training.train_iters=2", "checkpoint.export=false"]
    answer, on_cpu = json.loads(_command("plan", "--json", *words)), device.traits.is_host
    _command("train", *words, *answer["overrides"], "--out", folder / "run")
    key = "memory/host_peak_rss_gb" if on_cpu else "memory/device_max_allocated_gb"
    planned, measured = answer["peak_memory_gb"], max(_metrics(folder / "run", key))
    remark = f"{planned:.2f} GB were planned, and {measured:.2f} GB measured"
    # On a GPU, plan counts on no fused head, so it may be further above the peak than below it.
    if not 1 - _PLAN_TOLERANCE <= planned / measured <= (1 + _PLAN_TOLERANCE if on_cpu else 2):
        raise RuntimeError(remark)
    return remark
