"""KV hand-off on FastDeploy, whose `disaggregate_info` is built from the two registrations."""

from abc import abstractmethod

from data_plane.codec.jsontext import Object, dump
from data_plane.contract.failure import StartupError
from data_plane.sidecar.engines.fastdeploy.registration import FastDeployRegistration
from data_plane.sidecar.handoff.concurrent import Concurrent
from data_plane.sidecar.handoff.shared import KvConnector, transfer_uuid
from data_plane.sidecar.handoff.support import HandOff
from data_plane.sidecar.parts.discovery import Registration
from data_plane.sidecar.parts.replies import ReplyFormat
from data_plane.sidecar.parts.requests import RequestFormat
from data_plane.sidecar.upstream.request import UpstreamRequest
from tokenplane.v1.engine_pb2 import Leg
from tokenplane.v1.profile_pb2 import Transfer


class Disaggregate(Concurrent):
    def __init__(
        self, requests: RequestFormat, replies: ReplyFormat, registration: FastDeployRegistration
    ) -> None:
        super().__init__(requests, replies)
        self._registration = registration

    def transfers(self, prefill: bool) -> list[Transfer]:
        """Both engines need the same tensor parallel size, or the decode engine needs size 1."""
        own = self._registration.tp_size or 1
        contact = dump(self.contact()).decode()
        return [
            Transfer(method=f"{self.name}-tp{size}", together=True, contact=contact)
            for size in dict.fromkeys([own, 1] if prefill else [own])
        ]

    def contact(self) -> Object:
        return self._registration.instance_info()

    def pairing_fields(
        self, request: UpstreamRequest, leg: Leg, prefill: Object, decode: Object
    ) -> Object:
        ipc = (
            prefill["host_ip"] == decode["host_ip"]
            and all("ipc" in each["transfer_protocol"] for each in (prefill, decode))
            and prefill.get("tp_size", 1) == decode.get("tp_size", 1)
        )
        # The engines match the legs by request id, so even a client's id must be made unique.
        own, unique = request.body.get("request_id"), transfer_uuid(leg, request)
        return {
            "disaggregate_info": self.info(prefill, decode, "ipc" if ipc else "rdma"),
            "request_id": f"{own}-{unique}" if own else str(unique),
        }

    @abstractmethod
    def info(self, prefill: Object, decode: Object, protocol: str) -> Object: ...


class Nested(Disaggregate):
    """The format of first-generation engines, which do not register a `tp_size`."""

    name = "nested"

    def info(self, prefill: Object, decode: Object, protocol: str) -> Object:
        if protocol == "ipc":
            cache = {"port": decode["engine_worker_queue_port"], "device_ids": decode["device_ids"]}
        else:
            cache = {"port": decode["connector_port"], "rdma_port": decode["rdma_ports"]}
        return {
            "prefill": prefill,
            "decode": decode,
            "role": "decode",
            "transfer_protocol": protocol,
            "cache_info": {protocol: {"ip": decode["host_ip"]} | cache},
        }


class Flat(Disaggregate):
    """The format of later engines."""

    name = "flat"

    def info(self, prefill: Object, decode: Object, protocol: str) -> Object:
        return {
            "prefill_ip": prefill["host_ip"],
            "decode_ip": decode["host_ip"],
            "prefill_connector_port": prefill["connector_port"],
            "decode_connector_port": decode["connector_port"],
            "decode_device_ids": decode["device_ids"],
            "decode_rdma_ports": decode["rdma_ports"],
            "transfer_protocol": protocol,
            "decode_tp_size": decode.get("tp_size", 1),
        }


class FastDeployHandOff(HandOff):
    connectors = (Flat, Nested, KvConnector)

    def connector(self, registration: Registration | None) -> KvConnector:
        """Without --kv-transfer, the registration shows which format the engine reads."""
        if not issubclass(selected := self._selected(), Disaggregate):
            return super().connector(registration)
        if not isinstance(registration, FastDeployRegistration):
            raise StartupError(
                "a FastDeploy prefill or decode engine reports its KV ports only to /register: "
                "start it with --router, and `tokenplane serve` with --allow-register"
            )
        if not self.upstream.settings.kv_transfer and registration.tp_size is None:
            selected = Nested
        return selected(self._requests, self._replies, registration)
