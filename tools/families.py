"""Trains a tiny model of each causal language model family in transformers, and writes docs/families.md.

    python tools/families.py [FAMILY ...]

Each family's loss and gradients are compared with plain transformers on one document at a time. With names,
only those are run and nothing is written. The status is 1 if any family gives a wrong result or crashes.
"""

import multiprocessing
import re
import signal
import sys
import tempfile
import traceback
import warnings
from collections import Counter
from collections.abc import Iterator
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers
from transformers import CONFIG_MAPPING, AutoConfig, AutoModelForCausalLM, PreTrainedConfig
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from hp_models.probing.shrink import shrunk
from hp_models.probing.tiny import randomize
from hp_testkit import oracle
from hp_testkit.tiny import HYBRIDS, tiny_config, tiny_tokenizer
from hp_trainer import InputError, Trainer

PAGE = Path(__file__).parents[1] / "docs" / "families.md"
TOLERANCE, SECONDS, MOST_PARAMETERS = 1e-3, 300, 30_000_000
# Prompts and answers, in tokens. The first three share a prompt that is longer than a recurrence's chunk.
LENGTHS = ((70, 9), (70, 14), (70, 3), (5, 20))
# What a family's default config needs to be a decoder that runs.
CHANGES: dict[str, dict[str, Any]] = {
    **{family: {"head_dim": 16} for family in ("hunyuan_v1_dense", "hunyuan_v1_moe", "ministral")},
    "gemma3n_text": {"num_kv_shared_layers": 1},
    "deepseek_v2": {"num_experts_per_tok": 2},
    "dots1": {"n_routed_experts": 4, "n_shared_experts": 1, "num_experts_per_tok": 2},
    "plbart": {"decoder_attention_heads": 2},
    "whisper": {"decoder_attention_heads": 2},
    "xmod": {"default_language": "en_XX"},
}


class Result(NamedTuple):
    family: str
    outcome: str  # fast, slow, refused, not built, WRONG or CRASH
    reason: str = ""


def configs(family: str) -> Iterator[Any]:
    """Yield functions that make a small config, first those that keep most of the family's defaults."""
    changes = CHANGES.get(family, {})

    def from_defaults(layers: dict[str, Any], narrow: bool) -> PreTrainedConfig:
        if hasattr(AutoConfig.for_model(family, **changes), "is_decoder"):
            layers = layers | {"is_decoder": True}
        return shrunk(AutoConfig.for_model(family, **layers | changes), 1, 1, narrow_heads=narrow)

    if family in HYBRIDS:
        yield lambda: tiny_config(family)
    fewer: dict[str, Any] = {"num_hidden_layers": 6}
    cut = {"text_config": fewer} if "text_config" in CONFIG_MAPPING[family].sub_configs else fewer
    for layers, narrow in product((cut, {}), (True, False)):
        yield partial(from_defaults, layers, narrow)
    yield lambda: tiny_config(family, **{"is_decoder": True, "pad_token_id": 0} | changes)


def build(family: str, folder: Path) -> Any:
    """Save a tiny model that runs in plain transformers, and return it as that loads it."""
    faults = []
    for make in configs(family):
        try:
            config = make()
            with torch.device("meta"):
                if AutoModelForCausalLM.from_config(config).num_parameters() > MOST_PARAMETERS:
                    raise ValueError("its config does not shrink")
            torch.manual_seed(1)
            randomize(model := AutoModelForCausalLM.from_config(config))
            model.save_pretrained(folder)
            # Loading would also let fixed tables train, such as sinusoidal positions.
            fixed = [name for name, parameter in model.named_parameters() if not parameter.requires_grad]
            model = AutoModelForCausalLM.from_pretrained(
                folder, dtype=torch.float32, attn_implementation="eager"
            )
            logits = model(input_ids=torch.arange(90)[None] % 40 + 48, use_cache=False).logits
            if not logits.isfinite().all():
                raise ValueError("its logits are not finite")
            logits.sum().backward()
            model.zero_grad()
            for name in fixed:
                model.get_parameter(name).requires_grad_(False)
            tiny_tokenizer().save_pretrained(folder)
            return model
        except Exception as error:  # Each family's code raises its own.
            faults.append(f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0][:90]}")
    raise LookupError(faults[0])


def records() -> list[dict[str, list[int]]]:
    generator = torch.Generator().manual_seed(0)

    def tokens(count: int) -> list[int]:
        return torch.randint(48, 90, (count,), generator=generator).tolist()

    prompts = {length: tokens(length) for length, _ in LENGTHS}
    return [{"prompt_ids": prompts[prompt], "completion_ids": tokens(answer)} for prompt, answer in LENGTHS]


def compare(family: str, folder: Path, plain: Any) -> Result:
    training = {"precision": "fp32", "device": "cpu", "micro_batch_tokens": 400}
    try:
        trainer = Trainer({"model": {"name_or_path": folder}, "training": training})
    except InputError as error:
        return Result(family, "refused", str(error).partition("\n")[0].replace(str(folder), "it"))
    samples, module = trainer.encode(records()), trainer.module
    # A loss of one's own runs without dropout, as the plain model does.
    loss = trainer.forward_backward(samples, lambda logprobs, _: -torch.cat(logprobs).mean()).loss
    documents = [
        oracle.Document(torch.tensor(s.input_ids).long(), torch.tensor(s.weights), {"use_cache": False})
        for s in samples
    ]
    (expected := oracle.mean_loss(plain, documents)).backward()
    gradients = {n: torch.zeros_like(p) if p.grad is None else p.grad for n, p in plain.named_parameters()}
    floor = 1e-4 * torch.stack([gradient.norm() for gradient in gradients.values()]).norm()
    errors = {"the loss": abs(loss / expected.item() - 1)}
    for name, gradient in gradients.items():
        found = module.parameters.gather(name, gradient=True) if name in module.parameters.shapes else 0
        errors[name] = float((found - gradient).norm() / (gradient.norm() + floor))
    if wrong := [name for name, error in errors.items() if not error < TOLERANCE]:
        return Result(family, "WRONG", f"{wrong[0]} is off by {errors[wrong[0]]:.1e}")
    path = module.model.path
    if path.note:
        how = "with its full logits" if path.packed else "one document at a time"
        return Result(family, "slow", f"{how}: {path.note.partition('On the fast path, ')[2]}")
    return Result(family, "fast", module.model.unshared or "")


def run(family: str) -> Result:
    signal.signal(signal.SIGALRM, signal.default_int_handler)  # It raises KeyboardInterrupt.
    signal.alarm(SECONDS)
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as name, warnings.catch_warnings(action="ignore"):
        try:
            plain = build(family, Path(name))
        except (LookupError, KeyboardInterrupt) as error:
            return Result(family, "not built", str(error) or "it takes too long")
        try:
            return compare(family, Path(name), plain)
        except BaseException:
            return Result(family, "CRASH", traceback.format_exc(-3))


def page(results: list[Result]) -> str:
    def names(outcome: str, *, with_reason: bool | None = None) -> str:
        chosen = (r for r in results if r.outcome == outcome and with_reason in (None, bool(r.reason)))
        return ", ".join(f"`{result.family}`" for result in chosen)

    def table(outcome: str) -> str:
        by_reason: dict[str, list[str]] = {}
        for result in (result for result in results if result.outcome == outcome and result.reason):
            reason = re.sub(r" is off by \S+", " differs", result.reason).replace(result.family + " ", "it ")
            # hp's reasons begin with "the". Any other is an error's text, from inside the model.
            reason = re.sub(r": (?!the ).*", ": the model's own attention code fails on a pack", reason)
            by_reason.setdefault(reason.replace("|", "/").rstrip("."), []).append(f"`{result.family}`")
        rows = (f"| {', '.join(families)} | {reason} |" for reason, families in by_reason.items())
        return "\n".join(["| family | why |", "| --- | --- |", *rows])

    counts = Counter(result.outcome for result in results)
    return f"""# Model families

`uv run nox -s families` writes this page. It trains a tiny random model of each causal language model family in transformers {transformers.__version__}, on a CPU in fp32, and compares the loss and every gradient with plain transformers on one document at a time, to {TOLERANCE}. Your own model's config decides its [path](models.md#which-models-train), which may differ from that of the family's defaults.

## Fast

These {counts["fast"]} run packed, with the chunked head. The first ones also share prefixes.

{names("fast", with_reason=False)}

The defaults of these keep prefixes from being shared:

{table("fast")}

## Slow

These {counts["slow"]} are exact, and slower. The reason is the first difference that the probe found on the fast path.

{table("slow")}

## Refused

{table("refused")}

## Not built

No tiny model of these runs in plain transformers from their default configs, so they are untested. The probe judges a real one like any other.

{names("not built")}
"""  # noqa: E501


def main(families: list[str]) -> int:
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    transformers.logging.disable_progress_bar()
    results = []
    # Each family gets a new process, so that none sees what another has left behind.
    with multiprocessing.get_context("fork").Pool(2, maxtasksperchild=1) as pool:
        for result in pool.imap(run, families or sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)):
            print(*result, sep="\t", flush=True)
            results.append(result)
    print(dict(Counter(result.outcome for result in results)))
    if any(result.outcome.isupper() for result in results):
        return 1
    if not families:
        PAGE.write_text(page(results), encoding="utf-8")
    return 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
