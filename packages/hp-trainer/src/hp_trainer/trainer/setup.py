"""Setting a Trainer up from a config alone, with no data set to look at."""

from collections.abc import Mapping
from datetime import date
from typing import NamedTuple

from hp_models import Family
from hp_trainer.checkpoint.identity import identify_model, require_same_on_all_ranks
from hp_trainer.config.objects import with_stored_records, without_functions
from hp_trainer.config.reading import NO_SOURCE, ConfigLike, content_of, validate
from hp_trainer.config.schema import Config
from hp_trainer.config.version_1 import refuse_unread_keys
from hp_trainer.runtime.mesh import join_mesh
from hp_trainer.trainer.model.builder import DTYPES, precision_on
from hp_trainer.trainer.model.continued import with_adapter_settings
from hp_trainer.trainer.model.extensions import Extensions
from hp_trainer.trainer.model.preprocessor import Preprocessor
from hp_trainer.trainer.model.spec import DataProfile, build_spec
from hp_trainer.trainer.module import TrainModule, pretrained
from hp_trainer.trainer.parity.startup import TrainerFactory, check_parity
from hp_trainer.trainer.storage import Storage


class TrainerParts(NamedTuple):
    module: TrainModule
    preprocessor: Preprocessor
    storage: Storage
    notes: list[str]  # about slower paths that were taken, and checks that could not be made


def set_up(given: ConfigLike, extensions: Extensions, make_trainer: TrainerFactory) -> TrainerParts:
    """Check the config, join the other ranks, try the layout on a tiny model, and load the weights."""
    config = _read_config(given, extensions)
    mesh, device = join_mesh(config)
    preprocessor = Preprocessor.open(config, mesh.on_first_rank(date.today), extensions.media)
    source, precision = preprocessor.source, precision_on(device, config)
    config = with_adapter_settings(config, source)
    require_same_on_all_ranks(identify_model(config, source, precision), mesh)
    edits = preprocessor.edits(preprocessor.end_of_turn())
    vocab_size = max(Family.of(source.config).vocab_size, edits.min_vocab_size)
    token_rows = [token for token in preprocessor.untrained_tokens(edits) if token < vocab_size]
    data = DataProfile(preprocessor.settings.max_seq_len, edits, token_rows)
    spec = build_spec(config, extensions, preprocessor, data, mesh, device, DTYPES[precision])
    untried = check_parity(spec, source, mesh, make_trainer)
    loader = spec.open_weights(preprocessor)
    module = TrainModule(spec, mesh, pretrained(spec, loader))
    notes = [note for note in (device.note, spec.model.path.note, untried) if note]
    return TrainerParts(module, preprocessor, Storage(module, preprocessor, loader), notes)


def _read_config(given: ConfigLike, extensions: Extensions) -> Config:
    """Check a config of `train`, whose data and callbacks are not used here."""
    content, _ = without_functions(
        with_stored_records(content_of(given), lambda *_: NO_SOURCE), extensions.schema.function_keys
    )
    if isinstance(data := content.get("data") or {}, Mapping):
        content["data"] = {**data, "source": NO_SOURCE}
    config = validate(content, schema=extensions.schema)
    refuse_unread_keys(config.graph, extensions.sections)
    return config
