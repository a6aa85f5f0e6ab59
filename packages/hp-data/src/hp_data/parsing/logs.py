"""Takes the request and the reply out of the envelopes in which APIs log them."""

from typing import Any

from hp_data.errors import RecordError
from hp_data.parsing.fields import Fields, keys_of, lower_keys, maybe_data
from hp_data.parsing.turns import ROLES, are_turns, is_turn

REQUESTS = ("request", "body", "params", "input", "modelinput", "inputbodyjson", "request_body")
_ENVELOPES = ("body", "outputbodyjson", "result", "response", "choices", "candidates", "message", "output")


def with_request_unwrapped(row: dict[str, Any]) -> dict[str, Any]:
    """Return the row with the fields of its request, if it has one, as columns."""
    for name, value in row.items():
        # A table holds the request as JSON. An `input` that is JSON may be the question itself.
        is_request = str(name).lower() in REQUESTS
        is_question = str(name).lower() in ("input", "body") and "preferred_output" not in row
        value = maybe_data(value) if is_request and not is_question else value
        if is_request and isinstance(value, dict):
            request = with_request_unwrapped(value)
            keys = keys_of(request)
            if keys & {"messages", "contents"} or ("input" in keys and keys & {"model", "instructions"}):
                others = {key: item for key, item in row.items() if key != name and item is not None}
                # Neither of two fields of one name may hide the other.
                return request | {f"outer_{key}" if key in request else key: v for key, v in others.items()}
    return row


def reply_turns(value: Any, column: str, owner: Fields) -> list[Any] | None:
    """Return the turns in an API's reply, or None if the value is not one."""
    envelopes: list[tuple[dict[str, Any], str]] = []
    while not are_turns(value):
        if isinstance(value, list):
            if not value or not all(isinstance(_inside(item), dict) for item in value):
                return None
            if len(value) > 1:
                raise RecordError(
                    f"{column} holds {len(value)} replies.\nKeep the one that is to be learned."
                )
            value = value[0]
        elif not isinstance(value, dict):
            return None
        elif _is_reply(fields := lower_keys(value)):
            value = [value if fields.get("role") or fields.get("from") else value | {"role": "model"}]
        elif key := next((k for k in (*_ENVELOPES, "content") if isinstance(fields.get(k), dict | list)), ""):
            envelopes.append((value, key))
            value = fields[key]
        else:
            return None
    for envelope, key in envelopes:
        owner.take_from_envelope(envelope, [key], column)
    return list(value)


def _is_reply(fields: dict[str, Any]) -> bool:
    role = str(fields.get("role") or fields.get("from")).lower()
    return (is_turn(fields) and ROLES.get(role) == "assistant") or (
        keys_of(fields) == {"parts"} and all(map(keys_of, fields["parts"] or [None]))
    )


def _inside(choice: Any) -> Any:
    """Return the turn in one of OpenAI's choices or Gemini's candidates."""
    fields = lower_keys(choice) if isinstance(choice, dict) else {}
    turn = fields.get("message") or fields.get("content")
    return turn if isinstance(turn, dict) and _is_reply(lower_keys(turn)) else None
