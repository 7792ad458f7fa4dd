"""Where an engine publishes its KV events."""

import re
from dataclasses import dataclass, replace
from typing import Any, Self

from data_plane.contract.failure import StartupError
from data_plane.sidecar.upstream.address import Address

_TCP = re.compile(r"tcp://(.+):([0-9]{1,5})")
_ENDPOINT = re.compile(r"tcp://\S+:[0-9]{1,5}|ipc://.+")
_ANY_HOST = ("*", "0.0.0.0", "[::]", "::")
# The default endpoint of vLLM and SGLang.
_DEFAULT_ENDPOINT = "tcp://*:5557"


@dataclass(frozen=True)
class Source:
    """The ZMQ sockets of one rank."""

    endpoint: str
    #: The socket that replays missed events, or "".
    replay_endpoint: str = ""

    @classmethod
    def of(cls, config: Any) -> Self | None:
        """Parse the engine's --kv-events-config. None if it does not publish events."""
        if type(config) is not dict or config.get("publisher") != "zmq":
            return None
        if config.get("enable_kv_cache_events") is False:
            return None
        endpoint, replay = config.get("endpoint"), config.get("replay_endpoint")
        return cls(str(endpoint or _DEFAULT_ENDPOINT), str(replay or ""))

    @classmethod
    def parse(cls, setting: str) -> Self:
        """Parse the sidecar's --kv-events. Raises StartupError."""
        endpoints = [each.strip() for each in setting.split(",")]
        if len(endpoints) > 2 or not all(_ENDPOINT.fullmatch(each) for each in endpoints):
            raise StartupError(
                f"--kv-events must be off, tcp://HOST:PORT or ipc://PATH, not {setting!r}"
            )
        return cls(*endpoints)

    def for_ranks(self, ranks: int) -> list[Self]:
        """One source per rank, on consecutive ports."""
        if not _TCP.fullmatch(self.endpoint):
            return [self]
        return [self._changed(port_offset=rank) for rank in range(max(ranks, 1))]

    def with_engine_host(self, engine: Address) -> Self:
        """Replace a wildcard listen address, such as `*`, with the engine's host."""
        host = engine.url.host or "localhost"
        return self._changed(own_host=f"[{host}]" if ":" in host else host)

    def _changed(self, own_host: str = "", port_offset: int = 0) -> Self:
        def change(endpoint: str) -> str:
            if not (parts := _TCP.fullmatch(endpoint)):
                return endpoint
            host = own_host if own_host and parts[1] in _ANY_HOST else parts[1]
            return f"tcp://{host}:{int(parts[2]) + port_offset}"

        return replace(
            self, endpoint=change(self.endpoint), replay_endpoint=change(self.replay_endpoint)
        )
