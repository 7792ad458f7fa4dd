"""SGLang: the two engines meet in a room of the prefill engine's bootstrap server."""

from data_plane.codec.jsontext import Object, dump
from data_plane.sidecar.call import Call
from data_plane.sidecar.handoffs.concurrent import Concurrent
from tokenplane.v1.engine_pb2 import Leg
from tokenplane.v1.profile_pb2 import Transfer


class Bootstrap(Concurrent):
    name = "bootstrap"

    def transfers(self, prefill: bool) -> list[Transfer]:
        return [Transfer(method=self.name, together=True, contact=dump(self.contact()).decode())]

    def contact(self) -> Object:
        host, port = self.bootstrap
        return {"bootstrap_host": host, "bootstrap_port": port}

    def meeting(self, call: Call, leg: Leg, prefill: Object, decode: Object) -> Object:
        return prefill | {"bootstrap_room": (leg.handle + call.index) % (1 << 63)}
