"""What `data.share_prefixes` means for a run."""

from hp_models import Stage
from hp_trainer.config.schema import Config

# A shorter run of common tokens saves less than attention spends on one more range.
_PAYS_FROM = 16


def asked_to_share(config: Config) -> int:
    """The shortest run of common tokens to compute once, were sharing on."""
    return 1 if config.data.share_prefixes is True else _PAYS_FROM


def min_shared(config: Config, stage: Stage) -> int | None:
    """As `Packing` takes it."""
    return asked_to_share(config) if config.data.share_prefixes and not stage.unshared else None
