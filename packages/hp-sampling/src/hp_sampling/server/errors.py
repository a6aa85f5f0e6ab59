"""A refusal or a failure, in the form in which OpenAI's API gives it."""

from typing import Any

from hp_base import printable

_TYPES = {401: "authentication_error", 429: "rate_limit_error", 500: "server_error", 503: "server_error"}


class ApiError(Exception):
    """A request gets this in place of an answer. `param` names the field at fault."""

    def __init__(self, status: int, message: str, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.status, self._param, self._code = status, param, code

    @property
    def body(self) -> dict[str, Any]:
        kind, message = _TYPES.get(self.status, "invalid_request_error"), str(self).replace("\n", " ")
        return {
            "error": {"message": printable(message), "type": kind, "param": self._param, "code": self._code}
        }
