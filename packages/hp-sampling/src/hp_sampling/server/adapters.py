"""The adapters that clients load and unload by vLLM's routes, from one folder of the server's choice."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path

from hp_sampling.server.errors import ApiError
from hp_sampling.server.schema import LoadRequest, UnloadRequest

# The model computes with an adapter inside the context that it returns.
Adapter = Callable[[], AbstractContextManager[object]]

_MOST_LOADED = 16


class Adapters:
    """`read` gets the config and the weights of an adapter under `root`. One thread at a time changes them.

    Attributes:
        loaded: The adapters by name. A request keeps its own, though that is unloaded meanwhile.
    """

    def __init__(self, base_name: str, root: Path, read: Callable[[Path, Path], Adapter]) -> None:
        self._base_name, self._root, self._read = base_name, root.resolve(), read
        self.loaded: dict[str, Adapter] = {}

    def load(self, text: bytes) -> str:
        body = LoadRequest.parse(text)
        if (name := body.lora_name) in (self._base_name, *self.loaded):
            raise ApiError(400, f"the name {name} is taken.\nUnload it, or give another.", "lora_name")
        if len(self.loaded) >= _MOST_LOADED:
            raise ApiError(400, f"{_MOST_LOADED} adapters are loaded.\nUnload one, or restart the server.")
        files = (
            self._inside(body.lora_path, one) for one in ("adapter_config.json", "adapter_model.safetensors")
        )
        self.loaded[name] = self._read(*files)
        return f"{name} is loaded."

    def unload(self, text: bytes) -> str:
        if not self.loaded.pop(name := UnloadRequest.parse(text).lora_name, None):
            raise _unknown(name, "lora_name")
        return f"{name} is unloaded."

    def named(self, name: str | None) -> Adapter | None:
        """Return None for the base. It must not answer for an adapter that has gone."""
        if name is None or name == self._base_name:
            return None
        if not (adapter := self.loaded.get(name)):
            raise _unknown(name, "model")
        return adapter

    def _inside(self, folder: str, name: str) -> Path:
        """One answer serves for all failures, so that it tells nothing of the files elsewhere."""
        try:
            file = (self._root / folder / name).resolve()
            if file.is_relative_to(self._root) and file.name == name and file.is_file():
                return file
        except (OSError, ValueError, RuntimeError):
            pass
        message = f"{folder} has no {name} under the server's --sampler folder.\nPut the adapter there."
        raise ApiError(400, message, "lora_path")


def _unknown(name: str, field: str) -> ApiError:
    message = f"the server has no model named {name:.200}.\n/v1/models lists those that it has."
    return ApiError(404, message, field, "model_not_found")
