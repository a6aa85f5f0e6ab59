"""Reads the file of `chat --tools`: JSON schemas, or Python functions."""

import json
from pathlib import Path
from typing import Any, NamedTuple

from hp_base import InputError, first_line, load_function, load_functions
from hp_eval import PromptFormat
from hp_sampling import Toolbox

_FORMS = 'Give a .py file of functions, or a JSON list of {"name", "description", "parameters"}.'


class Tools(NamedTuple):
    """What the model is told of, and the functions behind that, if there are any."""

    schemas: tuple[dict[str, Any], ...] = ()
    toolbox: Toolbox | None = None


def read_tools(name: str, prompt_format: PromptFormat) -> Tools:
    if name.endswith(".py") or name.rpartition(":")[0].endswith(".py"):
        is_whole = name.endswith(".py")
        toolbox = Toolbox(load_functions(name, "--tools") if is_whole else [load_function(name, "--tools")])
        tools = Tools(toolbox.schemas, toolbox)
    else:
        try:
            content = json.loads(Path(name).expanduser().read_bytes())
        except OSError as error:
            raise InputError(f"--tools {name} cannot be read ({error.strerror}).\nCheck the path.") from None
        except (ValueError, RecursionError) as error:
            raise InputError(f"--tools {name} is not JSON ({first_line(error)}).\n{_FORMS}") from None
        tools = Tools(prompt_format.parse_tools(content, f"--tools {name}"))
    if not tools.schemas:
        raise InputError(f"--tools {name} holds no tool.\n{_FORMS}")
    return tools
