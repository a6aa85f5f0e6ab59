"""The chat template in a GGUF file, and the variables under which llama-server writes the trained prompt."""

import json
from collections.abc import Callable, Mapping
from typing import Any

from transformers import PreTrainedTokenizerBase

from hp_models.io.prompt_defaults import PromptDefaults

# llama-server defines these by itself, where transformers leaves them undefined. Each has values to try.
_SET_BY_THE_SERVER: dict[str, tuple[Any, ...]] = {
    "enable_thinking": (True, False),
    "date_string": ("01 Jan 2001", "02 Feb 2002"),
    "datetime": ("Jan 01 2001", "Feb 02 2002"),
}

Render = Callable[[Mapping[str, Any]], object]  # some prompts, under these further variables


def server_variables(trained: Mapping[str, Any], render: Render) -> dict[str, Any]:
    """Return what the server must be told, so that its own values change no prompt. None means undefined."""
    expected, needed = render({}), {}
    for name, values in _SET_BY_THE_SERVER.items():
        harmless = [value for value in values if render({name: value}) == expected]
        if len(harmless) < len(values):
            needed[name] = trained.get(name, next(iter(harmless), None))
    return needed


def server_options(variables: Mapping[str, Any]) -> list[str]:
    return ["--chat-template-kwargs", json.dumps(variables)] if variables else []


def server_templates(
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
