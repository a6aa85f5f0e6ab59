"""Fills a model that has gained an adapter or MTP modules, whose weights the source does not have."""

from collections.abc import Callable, Iterable

from torch import Tensor, nn

from hp_models.adapters.lora import Adapter
from hp_models.io.loader import PretrainedLoader


def load_initial_weights(
    model: nn.Module,
    adapter: Adapter | None,
    loader: PretrainedLoader,
    new_weights: Iterable[tuple[str, Tensor]],
    assign: Callable[[str, Tensor], None],
    wanted: Callable[[str], bool],
) -> None:
    """Call `assign(name, full tensor)` for each wanted parameter, and fill the model's buffers."""
    # peft moves an adapted layer's weight into a submodule.
    in_model = {name: adapter.name_in_model(name) if adapter else name for name in loader.names}
    skip = [name for name in loader.names if not wanted(in_model[name])]
    loader.load(lambda name, value: assign(in_model[name], value), skip=skip, buffers_of=model)
    for name, value in new_weights:
        if wanted(name):
            assign(name, value)
