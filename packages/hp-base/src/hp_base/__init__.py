"""What hp's packages share, without torch. The two modules for YAML need the extra `yaml`."""

from hp_base.errors import InputError, TrainingError, first_line, ran_out_of_memory
from hp_base.files import (
    PRIVATE,
    PUBLIC,
    cache_root,
    draft_of,
    mode_for,
    private_cache,
    sync,
    write_atomically,
)
from hp_base.loading import importing_from_here, load_function, load_functions
from hp_base.output import shows_bars, unbreakable_output
from hp_base.seeds import digest, seed_of
from hp_base.supervision import Stalled, contained, supervised
from hp_base.wording import counted, labelled, note, printable, say, without_secrets, write

__all__ = [
    "PRIVATE",
    "PUBLIC",
    "InputError",
    "Stalled",
    "TrainingError",
    "cache_root",
    "contained",
    "counted",
    "digest",
    "draft_of",
    "first_line",
    "importing_from_here",
    "labelled",
    "load_function",
    "load_functions",
    "mode_for",
    "note",
    "printable",
    "private_cache",
    "ran_out_of_memory",
    "say",
    "seed_of",
    "shows_bars",
    "supervised",
    "sync",
    "unbreakable_output",
    "without_secrets",
    "write",
    "write_atomically",
]
