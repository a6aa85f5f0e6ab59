"""Writes model.gguf and its Modelfile. All that can be refused is refused before any weight is read."""

import importlib.util
import json
import shutil
import subprocess
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from itertools import product
from pathlib import Path
from typing import Any, Protocol

from transformers import PreTrainedTokenizerBase

from hp_base import TrainingError
from hp_models.architecture.build import build_model
from hp_models.errors import ModelError
from hp_models.gguf.architectures import add_settings, architecture_of
from hp_models.gguf.modelfile import Turns, modelfile
from hp_models.gguf.vocabulary import Vocabulary
from hp_models.io.export_files import GGUF, MODELFILE
from hp_models.io.loader import PretrainedLoader
from hp_models.io.model_card import CardContent, as_gguf_card, unedited_card, write_card
from hp_models.io.prompt_defaults import PromptDefaults
from hp_models.io.source import ModelSource

_QUANTIZER = "llama-quantize"
_CHAT = [(role, "a") for role in ("system", "user", "assistant", "user")]
_TOOL = {
    "type": "function",
    "function": {"name": "f", "description": "f", "parameters": {"type": "object", "properties": {}}},
}
# llama-server defines these by itself, where transformers leaves them undefined. Each has values to try.
_SET_BY_THE_SERVER: dict[str, tuple[Any, ...]] = {
    "enable_thinking": (True, False),
    "date_string": ("01 Jan 2001", "02 Feb 2002"),
    "datetime": ("Jan 01 2001", "Feb 02 2002"),
}

Render = Callable[[Mapping[str, Any]], object]  # some prompts, under these further variables


class Prompting(Protocol):
    """How a model is prompted. `hp_eval.PromptFormat` is one."""

    @property
    def tokenizer(self) -> PreTrainedTokenizerBase: ...
    @property
    def system(self) -> str | None: ...
    @property
    def variables(self) -> Mapping[str, Any]: ...
    @property
    def stop_token_ids(self) -> Sequence[int]: ...
    def plain_ids(self) -> Sequence[int]: ...
    def render(self, turns: Turns, **fields: Any) -> str | None: ...


class GgufExport:
    """Making it refuses what cannot be converted. `mend` rewrites a template so that llama.cpp loads it.

    Attributes:
        server_options: Those with which llama-server prompts the model as it was trained.
        notes: What Ollama will do otherwise.
    """

    def __init__(
        self,
        source: ModelSource,
        prompting: Prompting,
        quantize: str | None,
        mend: Callable[[str], str] = str,
    ) -> None:
        self.require_tools(quantize)
        self._source, self._prompting, self._quantize = source, prompting, quantize
        self._architecture, tokenizer = architecture_of(source.config), prompting.tokenizer
        self._vocabulary = Vocabulary.of(tokenizer, prompting.plain_ids())
        if not prompting.stop_token_ids:
            raise ModelError("the model has no end token, so a server would not stop.\nSet model.eos_token.")
        stops = [str(tokenizer.decode([token])) for token in prompting.stop_token_ids]
        render = self._render if tokenizer.chat_template else None
        self._modelfile, self.notes = modelfile(render, prompting.system, stops)
        variables = _server_variables(prompting.variables, self._some_prompts) if render else {}
        defaults = PromptDefaults(prompting.system, prompting.variables)
        self._templates = _server_templates(tokenizer, defaults, variables, mend)
        self.server_options = ["--chat-template-kwargs", json.dumps(variables)] if variables else []

    @staticmethod
    def require_tools(quantize: str | None) -> None:
        """Refuse an export for which a package or a program is missing."""
        if importlib.util.find_spec("gguf") is None:
            raise ModelError(
                "--format gguf needs the package gguf.\nInstall the app's extra gguf, or: pip install gguf"
            )
        if quantize == "q4_k_m" and not shutil.which(_QUANTIZER):
            raise ModelError(
                f"q4_k_m needs {_QUANTIZER}, which is not on the PATH.\n"
                "Install llama.cpp, as with `conda install -c conda-forge llama.cpp`, or use --quantize q8_0."
            )

    def write(self, folder: Path, card: CardContent | None = None) -> None:
        """Write both files and a card into a folder that exists. Without `card`, hp's own is carried over."""
        from gguf import GGUFWriter

        from hp_models.gguf.tensors import write_tensors

        source, architecture, file = self._source, self._architecture, folder / GGUF
        model = build_model(source.config, trust_remote_code=source.trust_remote_code)
        loader = PretrainedLoader(source, model)
        whole = folder / "whole.gguf" if self._quantize == "q4_k_m" else file
        with closing(GGUFWriter(whole, architecture.name)) as writer:
            add_settings(writer, architecture, source.config)
            self._vocabulary.add_to(writer, source.config.vocab_size, self._prompting.stop_token_ids)
            if named := [{"name": name, "template": text} for name, text in self._templates.items()]:
                writer.add_chat_template(named)
            write_tensors(writer, model, loader, architecture, q8_0=self._quantize == "q8_0")
        if whole != file:
            done = subprocess.run([_QUANTIZER, whole, file, "Q4_K_M"], capture_output=True, check=False)
            if done.returncode:
                said = done.stderr.decode(errors="replace").strip()[-400:]
                raise TrainingError(f"{_QUANTIZER} failed: {said}\nUpdate llama.cpp, or use --quantize q8_0.")
            whole.unlink()
        (folder / MODELFILE).write_text(self._modelfile, encoding="utf-8", newline="\n")
        # Any other card may say anything, and is not copied.
        text = card.text(source.config.model_type) if card else unedited_card(source.folder)
        text = text or CardContent(source.name, source.revision).text(source.config.model_type)
        write_card(folder, as_gguf_card(text, self._quantize))

    def _render(self, turns: Turns, **fields: Any) -> str | None:
        text, bos = self._prompting.render(turns, **fields), str(self._prompting.tokenizer.bos_token)
        return text.removeprefix(bos) if text and self._vocabulary.adds_bos else text

    def _some_prompts(self, variables: Mapping[str, Any]) -> list[str | None]:
        cases = product((_CHAT[1:2], _CHAT[:2], _CHAT[1:]), ((), (_TOOL,)))
        return [self._render(turns, tools=tools, template_kwargs=variables) for turns, tools in cases]


def _server_variables(trained: Mapping[str, Any], render: Render) -> dict[str, Any]:
    """Return what llama-server must be told, so that its own values change no prompt. None is undefined."""
    expected, needed = render({}), {}
    for name, values in _SET_BY_THE_SERVER.items():
        harmless = [value for value in values if render({name: value}) == expected]
        if len(harmless) < len(values):
            needed[name] = trained.get(name, next(iter(harmless), None))
    return needed


def _server_templates(
    tokenizer: PreTrainedTokenizerBase,
    defaults: PromptDefaults,
    variables: Mapping[str, Any],
    mend: Callable[[str], str],
) -> dict[str, str]:
    """Return the tokenizer's templates by name, with the defaults, for a server that is told `variables`."""
    own = tokenizer.chat_template
    # A server's variable can only be given another value, so the template takes None for undefined.
    undefined = "".join(
        f"{{%- if {name} is none -%}}{{%- set {name} = hp_undefined -%}}{{%- endif %}}\n"
        for name, value in variables.items()
        if value is None and name not in defaults.variables
    )
    named = own if isinstance(own, dict) else {"default": own} if own else {}
    return {name: defaults.put_into(undefined + mend(text), tokenizer) for name, text in named.items()}
