"""What a stored graph depends on, beside what hp-graph itself watches."""

import sys
from importlib import import_module
from pathlib import Path

from hp_base import digest
from hp_graph_train.config import GraphConfig
from hp_models import ModelWithLoss

_PACKAGES = ("graph", "graph_train", "kernels", "losses", "models", "parallel", "trainer")
_LIBRARIES = ("torch", "transformers", "peft", "torchao")
# These reach a graph only through its inputs. Any other key may change it.
_OUTSIDE = ("output_dir", "data.", "checkpoint.", "optimizer.", "lr_scheduler.", "generation.", "metrics.")
_LENGTH = ("training.epochs", "training.train_iters", "training.stop_at_step", "training.global_batch_size")


def cache_key(model: ModelWithLoss, config: GraphConfig) -> str | None:
    """Return None for a model with code of its own, whose files are not all known."""
    if config.model.trust_remote_code:
        return None
    folders = (Path(str(import_module(f"hp_{name}").__file__)).parent for name in _PACKAGES)
    files = {file for folder in folders for file in folder.rglob("*.py")}
    files |= {Path(str(sys.modules[type(module).__module__].__file__)) for module in model.modules()}
    parts = (
        [(file, (found := file.stat()).st_mtime_ns, found.st_size) for file in sorted(files)],
        [getattr(sys.modules.get(name), "__version__", None) for name in _LIBRARIES],
        {key: value for key, value in config.flat().items() if not key.startswith(_OUTSIDE + _LENGTH)},
        (model, model.model.config, model.path, model.objective, model.adapter and model.adapter.lora),
        [stored.key for stored in model.frozen.formats.values()],
    )
    return digest(repr(parts))
