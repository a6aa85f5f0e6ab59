"""The server at `generation.endpoint`: what it can be sent, and the adapter's files that it reads."""

import secrets
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from torch import Tensor

from hp_base import InputError
from hp_models import ADAPTER_FILES, write_adapter
from hp_sampling import ServerError, VllmClient
from hp_trainer.config.schema import Config
from hp_trainer.errors import SamplerFailed
from hp_trainer.trainer.model.spec import ParallelModelSpec

_SECONDS_TO_LEAVE = 10


def check_sendable(spec: ParallelModelSpec) -> None:
    """Refuse a model of which more is trained than vLLM's route for adapters carries."""
    config, adapter = spec.config, spec.model.adapter
    if not adapter:
        raise InputError(
            "generation.endpoint is sent each version of a LoRA adapter, and this run trains the weights "
            "themselves, for which vLLM's API has no such route.\nSet lora.rank=16, or remove the endpoint."
        )
    lora = adapter.lora
    causes = {
        "lora.also_train trains whole modules.\nRemove that key": lora.also_train,
        "lora.experts adapts stacked experts.\nRemove that key": lora.experts,
        "model.mtp_depth adds modules.\nRemove that key": config.model.mtp_depth,
        "this run also trains the rows of tokens that the model never learned.\n"
        "Start from a model that was fine-tuned with this chat template": lora.tokens,
        "this run's prompts have images or video.\nTrain on text": spec.media,
    }
    for cause in (cause for cause, holds in causes.items() if holds):
        raise InputError(
            f"generation.endpoint takes only tokens and an adapter of linear layers, and {cause}, "
            "or remove the endpoint."
        )
    if not (config.generation.adapter_dir or config.output_dir):
        raise InputError(
            "generation.endpoint reads the adapter from files.\n"
            "Set generation.adapter_dir to a folder that the server sees under the same path."
        )


def open_server(config: Config, seconds: float | None = None) -> VllmClient:
    """By default it gives up early enough that the run can save before its watchdog ends it."""
    settings = "generation.endpoint", "training.timeout_seconds, of which that is half"
    seconds = seconds or config.training.timeout_seconds / 2
    return VllmClient(str(config.generation.endpoint), "HP_SAMPLER_KEY", seconds, settings)


def check_server(config: Config, longest: int) -> None:
    """Refuse a server that does not answer, or cannot hold a sequence of `longest` tokens."""
    try:
        context = (server := open_server(config)).names().context
    except ServerError as error:
        raise InputError(f"generation.endpoint: {error}") from None
    if context and context < longest:
        raise InputError(
            f"generation.endpoint: {server.url} holds {context:,} tokens, and a prompt with its answer may "
            f"have {longest:,}.\nRaise its --max-model-len (data.max_seq_len for hp's serve), or lower "
            "generation.max_new_tokens or data.max_seq_len."
        )


class SentAdapters:
    """It keeps one version on the server. No name comes twice, since vLLM's cache of prefixes goes by it.

    Attributes:
        owner: It begins each name. Whatever else the server or the folder has of this owner is removed.
        name: The version that is loaded, if any.
        is_in_use: Whether requests may be open. vLLM's engine fails on one whose adapter's files have gone.
    """

    def __init__(self, server: VllmClient, spec: ParallelModelSpec) -> None:
        self._server, self._spec, config = server, spec, spec.config
        self._leaving = open_server(config, _SECONDS_TO_LEAVE)
        given = config.generation.adapter_dir
        self._root = Path(given or Path(str(config.output_dir), "sampler")).expanduser().resolve()
        self.owner, self.name, self.is_in_use = secrets.token_hex(8), "", False

    def replace(self, weights: Mapping[str, Tensor]) -> str:
        """Load these weights in place of the last ones, and return their name."""
        self._clear(self._server)
        adapter, name = self._spec.model.adapter, f"hp-{self.owner}-{secrets.token_hex(6)}"
        assert adapter
        try:
            (folder := self._root / name).mkdir(parents=True)
            write_adapter(folder, adapter, weights, self._spec.config.model.name_or_path)
        except OSError as error:
            raise SamplerFailed(
                f"{self._root} cannot be written ({error}).\nMake room, or set generation.adapter_dir."
            ) from None
        try:
            self._server.load(name, folder)
        except ServerError as error:
            if error.status in (0, 401, 403):
                raise
            raise ServerError(
                f"the adapter was not loaded: {str(error).splitlines()[0]}\n"
                f"The server must see {self._root} (generation.adapter_dir) under that path. vLLM needs "
                f"VLLM_ALLOW_RUNTIME_LORA_UPDATING=1, --enable-lora and a --max-lora-rank of at least "
                f"{adapter.lora.rank}, and hp's serve needs --sampler with that folder or one above it."
            ) from None
        self.name = name
        return name

    def close(self) -> None:
        """Unload and delete what was sent. What a failure keeps from that, the owner's next run removes."""
        if not self.is_in_use and self._folders():
            with suppress(ServerError):
                self._clear(self._leaving)
            with suppress(OSError):
                if not self._spec.config.generation.adapter_dir:
                    self._root.rmdir()

    def _clear(self, server: VllmClient) -> None:
        self.name = ""
        for name in server.names().adapters:
            if name.startswith(f"hp-{self.owner}-"):
                server.unload(name)
        for folder in self._folders():
            with suppress(OSError):
                for file in ADAPTER_FILES:
                    (folder / file).unlink(missing_ok=True)
                folder.rmdir()

    def _folders(self) -> list[Path]:
        return list(self._root.glob(f"hp-{self.owner}-{'[0-9a-f]' * 12}"))
