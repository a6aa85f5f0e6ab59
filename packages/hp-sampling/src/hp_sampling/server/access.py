"""Where the server listens, and whom it answers."""

import hmac
import ipaddress
import socket
from collections.abc import Mapping
from urllib.parse import urlsplit

from hp_base import InputError
from hp_sampling.server.errors import ApiError


class Listener:
    """A listening socket, and the key that guards it. An address other than loopback needs one."""

    def __init__(self, host: str = "127.0.0.1", port: int = 0, key: str | None = None) -> None:
        self._host, self._key = host.lower(), key.encode(errors="surrogateescape") if key else None
        try:
            # Most clients try IPv4 first.
            family, *_, address = min(socket.getaddrinfo(host, port, type=socket.SOCK_STREAM))
            if not (key or _is_loopback(str(address[0]))):
                raise InputError(
                    f"--host {host} lets other machines in, so it needs a key.\n"
                    "Set HP_SERVE_KEY to a secret, and give clients that as their API key."
                )
            self.socket = socket.create_server(address, family=family)
        except (OSError, UnicodeError) as error:
            raise InputError(
                f"cannot listen on {host!r}, port {port} ({error}).\n"
                "Give another --host or --port. --port 0 takes a free one."
            ) from None
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # Connections inherit it.

    @property
    def url(self) -> str:
        host, port, *_ = self.socket.getsockname()
        return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"

    def check(self, method: str, headers: Mapping[str, str]) -> None:
        """Refuse a request that lacks the key or, if there is none, that a web page could have sent."""
        if self._key:
            scheme, _, given = headers.get("authorization", "").partition(" ")
            if not (hmac.compare_digest(given.encode("latin-1"), self._key) and scheme.lower() == "bearer"):
                raise ApiError(401, "the API key is wrong.\nGive the server's key.", code="invalid_api_key")
            return
        # A page can point a name of its own at this machine.
        if not self._is_own(headers.get("host", "")):
            raise ApiError(403, f"without a key, only this machine's own names are served.\nUse {self.url}.")
        # A page needs the server's consent to send this type, and no other.
        kind = headers.get("content-type", "").partition(";")[0].strip().lower()
        if method == "POST" and kind != "application/json":
            raise ApiError(400, "the body is not declared as JSON.\nSend Content-Type: application/json.")

    def _is_own(self, host: str) -> bool:
        try:
            name = urlsplit(f"//{host}").hostname or ""
            return name in ("localhost", self._host) or _is_loopback(name)
        except ValueError:
            return False


def _is_loopback(address: str) -> bool:
    return ipaddress.ip_address(address).is_loopback
