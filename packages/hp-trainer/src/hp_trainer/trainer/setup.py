"""All that comes before a Trainer's weights load, whether a run has read its data or there is none."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from datetime import date

import torch

from hp_mesh import Device, MeshContext
from hp_models import ExecutionPath, Family, PretrainedLoader, TokenizerEdits
from hp_trainer.app import App
from hp_trainer.checkpoint.identity import identify_model, require_same_on_all_ranks
from hp_trainer.checkpoint.state import Checkpoint
from hp_trainer.config.objects import with_stored_records, without_functions
from hp_trainer.config.reading import NO_SOURCE, ConfigLike, content_of, validate
from hp_trainer.config.schema import Config
from hp_trainer.needs import OtherModel, needs_of
from hp_trainer.runtime.mesh import join_mesh
from hp_trainer.runtime.supervisor import Supervisor
from hp_trainer.trainer.endpoint import check_sendable
from hp_trainer.trainer.masters import InitialWeights
from hp_trainer.trainer.model.builder import DTYPES, precision_on, with_adapter_settings
from hp_trainer.trainer.model.frozen_spec import FrozenModels, FrozenSpec
from hp_trainer.trainer.model.preprocessor import Preprocessor
from hp_trainer.trainer.model.spec import DataProfile, ParallelModelSpec, build_spec
from hp_trainer.trainer.parity.startup import check_parity


@dataclass(frozen=True)
class Setup:
    """A model that has passed every check, with weights that are ready to load."""

    spec: ParallelModelSpec
    mesh: MeshContext
    preprocessor: Preprocessor
    profile: DataProfile
    loader: PretrainedLoader
    notes: list[str]  # about slower paths that were taken, and checks that could not be made
    # Those of a data set that all ranks have compared. With None, the Trainer checks each call's samples.
    edits: TokenizerEdits | None = None
    start: Checkpoint | None = None
    supervisor: Supervisor | None = None
    initial: InitialWeights | None = None  # in place of the loader's


def set_up(given: ConfigLike, app: App) -> Setup:
    """Check a config of `train`, whose data and callbacks are not used, and join the other ranks."""
    stripped = with_stored_records(content_of(given), lambda *_: NO_SOURCE)
    content, _ = without_functions(stripped, app.schema.function_keys)
    if isinstance(data := content.get("data") or {}, Mapping):
        content["data"] = {**data, "source": NO_SOURCE}
    config = validate(content, schema=app.schema)
    (mesh, device), needs = join_mesh(config), needs_of(app, config)
    preprocessor = Preprocessor.open(
        config, mesh.on_first_rank(date.today), app.media_for(config), learn_from=needs.learn_from
    )
    preprocessor.require_trainable(config)
    source, precision = preprocessor.source, precision_on(device, config)
    config = with_adapter_settings(config, source)
    require_same_on_all_ranks(identify_model(config, source, precision), mesh)
    edits = preprocessor.edits(preprocessor.end_of_turn())
    vocab_size = max(Family.of(source.config).vocab_size, edits.min_vocab_size)
    profile = DataProfile(
        preprocessor.settings.max_seq_len,
        edits,
        [token for token in preprocessor.untrained_tokens(edits) if token < vocab_size],
        group_size=needs.group_size,
        completions=needs.completions if needs.sampling else 0,
    )
    spec, notes = resolve_model(config, app, preprocessor, profile, mesh, device, DTYPES[precision])
    return Setup(spec, mesh, preprocessor, profile, spec.open_weights(preprocessor, mesh.device), notes)


def resolve_model(
    config: Config,
    app: App,
    preprocessor: Preprocessor,
    profile: DataProfile,
    mesh: MeshContext,
    device: Device,
    dtype: torch.dtype,
) -> tuple[ParallelModelSpec, list[str]]:
    """Decide how the model is laid out, and try that on a tiny copy. Also return `Setup.notes`."""
    frozen = frozen_models(config, app, preprocessor, dtype, mesh.on_first_rank)
    spec = build_spec(config, app, preprocessor, profile, mesh, device, dtype, frozen)
    if config.generation.endpoint:
        check_sendable(spec)
    if key := needs_of(app, config).sampling:
        spec.sampling_room.check(key)
    untried = check_parity(spec, preprocessor.source, mesh)
    return spec, [note for note in (device.note, spec.model.path.note, untried) if note]


def frozen_models(
    config: Config,
    app: App,
    trained: Preprocessor,
    dtype: torch.dtype,
    once: Callable[[Callable[[], ExecutionPath]], ExecutionPath] = lambda probe: probe(),
) -> FrozenModels:
    """Check the reference and the teacher that the app's algorithm asks for."""

    def spec_of(wanted: OtherModel | bool | None, *, keeps_head: bool) -> FrozenSpec | None:
        if not isinstance(wanted, OtherModel):
            return None
        return FrozenSpec.of(
            wanted, config, trained, app.media_for(config), dtype, once, keeps_head=keeps_head
        )

    needs = needs_of(app, config)
    reference, teacher = spec_of(needs.reference, keeps_head=False), spec_of(needs.teacher, keeps_head=True)
    return FrozenModels(reference, teacher, asks_reference=bool(needs.reference))
