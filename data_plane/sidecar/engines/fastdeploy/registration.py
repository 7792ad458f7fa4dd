"""The body of FastDeploy's POST /register, in all three generations of its format."""

from typing import Annotated, Literal, Self

import msgspec
from msgspec import Meta
from msgspec.structs import replace
from yarl import URL

from data_plane.codec.jsontext import Object
from data_plane.contract.failure import Failure, StartupError
from data_plane.sidecar.upstream.address import Address

Role = Literal["mixed", "prefill", "decode"]
_ROLES: dict[str, Role] = {"mixed": "mixed", "prefill": "prefill", "decode": "decode"}
_Numbers = Annotated[list[int | str], Meta(max_length=1024)]


class FastDeployRegistration(msgspec.Struct, frozen=True):
    """The fields that a router needs. Any others are ignored."""

    role: str
    host_ip: Annotated[str, Meta(min_length=1, max_length=300)]
    port: int | str
    connector_port: int | str | None = 0
    engine_worker_queue_port: int | str | None = 0
    transfer_protocol: list[Literal["ipc", "rdma"]] = []
    rdma_ports: _Numbers | None = None
    device_ids: _Numbers | None = None
    #: The first generation omits this.
    tp_size: Annotated[int, Meta(ge=1)] | None = None
    metrics_port: int | str | None = None
    #: These two change while the engine runs. Only the third generation sends them.
    is_paused: bool | None = None
    version: Annotated[str, Meta(max_length=200)] | int | None = None

    @classmethod
    def parse(cls, body: str) -> Self:
        try:
            return msgspec.json.decode(body, type=cls)
        except (msgspec.DecodeError, RecursionError) as problem:
            raise Failure.invalid(f"the registration is not valid: {problem}") from None

    @property
    def link_role(self) -> Role:
        if self.role.lower() not in _ROLES:
            raise Failure.invalid("role must be mixed, prefill or decode", "role")
        return _ROLES[self.role.lower()]

    @property
    def address(self) -> Address:
        if not (port := port_of(self.port)):
            raise Failure.invalid("port must be a number from 1 to 65535", "port")
        scheme, _, host = self.host_ip.rpartition("://")
        try:
            url = URL.build(scheme=scheme or "http", host=host.strip("[]"), port=port)
            return Address.parse(str(url))
        except (ValueError, StartupError):
            raise Failure.invalid("host_ip must be an address or a host name", "host_ip") from None

    @property
    def weights_version(self) -> str:
        return "" if self.version is None else str(self.version)

    def is_same_engine(self, other: Self) -> bool:
        """Whether two registrations are equal except for `is_paused` and `version`."""
        return replace(self, is_paused=other.is_paused, version=other.version) == other

    def instance_info(self) -> Object:
        """The description of this engine that FastDeploy's own router would send to engines."""
        info: Object = {
            "role": self.role.upper(),
            "host_ip": self.host_ip,
            "port": str(self.port),
            "connector_port": str(self.connector_port),
            "engine_worker_queue_port": str(self.engine_worker_queue_port),
            "transfer_protocol": self.transfer_protocol,
            "rdma_ports": [str(port) for port in self.rdma_ports or ()],
            "device_ids": [str(device) for device in self.device_ids or ()],
        }
        later = {"tp_size": self.tp_size, "is_paused": self.is_paused, "version": self.version}
        return info | {key: value for key, value in later.items() if value is not None}


def port_of(value: int | str | None) -> int:
    """`value` as a port number, or 0 if it is invalid."""
    text = str(value)
    return int(text) if text.isdecimal() and len(text) <= 5 and int(text) < 1 << 16 else 0
