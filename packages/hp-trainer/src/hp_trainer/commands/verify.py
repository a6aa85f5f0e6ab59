"""`verify`: one step in the run's layout, against plain transformers on one process."""

import copy
import gc
import json
import sys
import tempfile
from collections.abc import Callable
from contextlib import redirect_stdout
from dataclasses import asdict, replace
from datetime import date
from pathlib import Path
from typing import Any

import torch
from transformers import PreTrainedConfig
from transformers.utils import logging

from hp_mesh import Device, MeshContext, World
from hp_models import ModelSource, StartingWeights, auto_class
from hp_monitor import strictly
from hp_trainer.app import App
from hp_trainer.assembly import open_mesh
from hp_trainer.config.schema import Config
from hp_trainer.engine import engine_of
from hp_trainer.errors import InputError, as_input_errors
from hp_trainer.feed import Feed
from hp_trainer.inputs import read_inputs
from hp_trainer.job import lay_out
from hp_trainer.launch import usable_cores
from hp_trainer.memory import check_reference_fits
from hp_trainer.output import note
from hp_trainer.proof.comparison import TOLERANCE, Verdict, away_from_zero, compare, plain_step, run_in_layout
from hp_trainer.schedule import Schedule


def verify(config: Config, app: App, *, layers: int | None, as_json: bool) -> int:
    with (
        as_input_errors(),
        redirect_stdout(sys.stderr if as_json else sys.stdout),
        tempfile.TemporaryDirectory(prefix="hp-verify-") as scratch,
    ):
        with open_mesh(config) as (mesh, device):
            against_reference = _layout_side(config, app, layers, mesh, device, Path(scratch))
        # The other ranks end here, which leaves their memory and cores to the reference.
        if mesh.rank:
            return 0
        gc.collect()
        if World.current().size > 1:
            torch.set_num_threads(usable_cores())
        verdict = against_reference()
    _report(verdict, as_json)
    return 0 if verdict.ok else 1


def _layout_side(
    config: Config, app: App, layers: int | None, mesh: MeshContext, device: Device, scratch: Path
) -> Callable[[], Verdict]:
    """The gradients go to files, so that the two sides need not fit in memory together."""
    inputs = read_inputs(config, date.today(), app)
    source = copy.copy(inputs.source)
    source.config = _first_layers(source.config, layers)
    inputs = replace(inputs, source=source)
    laid = lay_out(config, app, inputs, mesh, device, torch.float32, optimizer=False)
    stage, seed = laid.assembly.stage, config.training.seed
    check_reference_fits(stage, device, config)
    start = StartingWeights(
        source, laid.assembly.as_in_source, scratch_seed=seed if config.model.from_scratch else None
    )
    if mesh.rank == 0:
        print(f"{source.name} in fp32 on {device.name}: {mesh.layout}", flush=True)
        if laid.plan.styles or laid.plan.stages:
            print(laid.plan, flush=True)
        if stage.method.note:
            note(stage.method.note)
    engine = engine_of(app)(stage, laid.plan, mesh, laid.parallel, config)
    weights = engine.weights
    stage.load(
        start,
        lambda name, value: weights.assign(name, away_from_zero(name, value)),
        seed=seed,
        wanted=weights.holds,
    )
    weights.after_update()
    feed = Feed(inputs.dataset, config, engine.needs, laid.micro_batch_tokens, mesh)
    work = feed.training(next(iter(Schedule(config, inputs.dataset.order.epoch_size))))
    shared = sum(mesh.gather_objects(sum(int(batch.shared.sum()) for batch in work.batches)))
    if mesh.rank == 0 and shared:
        print(
            f"{shared * mesh.dp.size // mesh.size:,} of the step's {work.sizes.tokens:,} tokens are shared",
            flush=True,
        )
    loss, routes = run_in_layout(engine, stage, work, mesh)
    files = {name: scratch / str(index) for index, name in enumerate(weights.shapes)}
    for name, file in files.items():
        gradient = weights.gather(name, gradient=True)
        if mesh.rank == 0:
            try:
                torch.save(gradient, file)
            except (OSError, RuntimeError) as error:
                raise InputError(
                    f"the gradients do not fit in {scratch} ({error}).\nSet TMPDIR to a folder with room."
                ) from None
    # The reference needs the Stage's names and rules, and none of its memory.
    twin = laid.reassemble().stage

    def against_reference() -> Verdict:
        plain = plain_step(_plain_model(source, start, config), twin, config)
        return compare(
            plain, work.samples, loss, routes, list(files), lambda name: torch.load(files[name]), inputs.media
        )

    return against_reference


def _first_layers(config: PreTrainedConfig, layers: int | None) -> PreTrainedConfig:
    config = copy.deepcopy(config)
    text = config.get_text_config(decoder=True)
    if layers is not None and layers < (before := text.num_hidden_layers):
        for key, value in vars(text).items():
            if isinstance(value, list) and len(value) == before and ("layer" in key or "block" in key):
                vars(text)[key] = value[:layers]
        text.num_hidden_layers = layers
    return config


@torch.no_grad()
def _plain_model(source: ModelSource, start: StartingWeights, config: Config) -> Any:
    options = {"attn_implementation": "eager", "experts_implementation": "eager", "dtype": torch.float32}
    options["trust_remote_code"] = source.trust_remote_code
    logging.disable_progress_bar()
    # It would list the layers that --layers leaves out.
    logging.set_verbosity_error()
    if config.model.from_scratch:
        model = auto_class(source.config).from_config(source.config, **options)
    else:
        model = auto_class(source.config).from_pretrained(
            source.weight_files[0].parent, config=source.config, **options
        )
    if (known := len(model.get_input_embeddings().weight)) < start.vocab_size:
        model.resize_token_embeddings(start.vocab_size, mean_resizing=False)
        for parameter in {
            *model.get_input_embeddings().parameters(),
            *model.get_output_embeddings().parameters(),
        }:
            parameter[known:] = parameter[:known].mean(0)
    if config.model.from_scratch:
        start.load(lambda name, value: model.get_parameter(name).copy_(value), buffers_of=model)
    return model


def _report(verdict: Verdict, as_json: bool) -> None:
    if as_json:
        print(json.dumps({"ok": verdict.ok} | strictly(asdict(verdict))))
        return
    print(f"loss {verdict.loss:.7f}; on one plain device {verdict.reference_loss:.7f}")
    print(
        f"of {verdict.parameters} gradients, the worst is {verdict.worst_parameter}: "
        f"off by {verdict.max_relative_error:.1e} (the limit is {TOLERANCE:.0e})"
    )
    if verdict.near_ties:
        print(
            f"{verdict.near_ties} routing(s) were near-ties that rounding decides; the reference "
            "followed the layout"
        )
    if verdict.misrouted:
        print(f"{verdict.misrouted} routing(s) differ by more than a near-tie")
    print(
        "ok: this layout gives the one-device result"
        if verdict.ok
        else "DIFFERENT: do not train with this layout"
    )
