"""`Sidecar` implements the SDK's `Engine` interface on top of an engine's HTTP API.

It detects the engine's dialect, reports its profile, health and load to the router, and forwards
attempts and operator commands to it.
"""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable

from data_plane.codec.jsontext import Object
from data_plane.contract.failure import Failure, StartupError
from data_plane.contract.names import check_name
from data_plane.runtime.budget import Budget
from data_plane.runtime.race import first_to_end
from data_plane.runtime.settings import ProcessSettings
from data_plane.sdk.attempt import Attempt
from data_plane.sdk.engine import Engine, Report
from data_plane.sdk.settings import LinkSettings
from data_plane.sidecar.engines import generic
from data_plane.sidecar.engines.catalog import detect
from data_plane.sidecar.engines.dialect import Dialect
from data_plane.sidecar.handoff.concurrent import Concurrent
from data_plane.sidecar.handoff.shared import KvConnector
from data_plane.sidecar.http.connector import Resolver, resolve
from data_plane.sidecar.memory import release_memory, reserve_memory
from data_plane.sidecar.parts.discovery import Discovery, Registration, local_name
from data_plane.sidecar.parts.kv_source import Source
from data_plane.sidecar.probe.capabilities import describe_resume_capability, probe_capabilities
from data_plane.sidecar.probe.kv_events.follower import Follower, find_sources
from data_plane.sidecar.probe.load import LoadWatch
from data_plane.sidecar.probe.monitor import Frozen, Monitor
from data_plane.sidecar.settings import SidecarSettings
from data_plane.sidecar.stream.generation import Generation, tickets_of
from data_plane.sidecar.stream.native import generate_with_hand_off, select_adapter
from data_plane.sidecar.stream.reader import Aborted
from data_plane.sidecar.stream.relay import RELAYED, relay
from data_plane.sidecar.stream.shared_cache import SharedCache
from data_plane.sidecar.upstream.address import Address
from data_plane.sidecar.upstream.client import Dormant, Upstream, is_auth_error
from data_plane.sidecar.upstream.exchange import Unreachable
from data_plane.sidecar.upstream.replies import entries_of, parse, raise_if_error
from data_plane.sidecar.upstream.request import NATIVE_PATH, PATH_OF
from tokenplane.v1 import error_pb2 as error
from tokenplane.v1.engine_pb2 import Shards
from tokenplane.v1.profile_pb2 import ROLE_PREFILL, Abilities, Profile, Reach

log = logging.getLogger("tokenplane.sidecar")

_WAIT_SECONDS = 0.25
_PAUSED = "the engine has registered as paused"


class Sidecar(Engine):
    external_weights = True

    def __init__(
        self,
        url: str,
        settings: SidecarSettings,
        link: LinkSettings,
        registration: Registration | None = None,
        resolver: Resolver = resolve,
        budget: Budget | None = None,
    ) -> None:
        """`budget` is the memory budget shared by the whole process."""
        self._shared_cache = SharedCache()
        self._budget = budget or Budget(ProcessSettings())
        #: Called with the cause each time that the engine becomes unhealthy.
        self.on_unhealthy: Callable[[Failure], None] = lambda failure: None
        self._upstream = Upstream(Address.parse(url), settings, resolver)
        self._role, self._capacity = link.role, link.capacity
        self._registration = registration
        self._monitor = Monitor(self._upstream, self._probe, self._health_changed)
        self._dialect = Dialect(generic.SPEC, self._upstream)
        self._connector = KvConnector(self._dialect.requests, self._dialect.replies)
        self._profile: Profile | None = None
        self._load = LoadWatch(self._dialect.load, self._needs_a_limit)
        self._stores_responses = True
        self._needs_discovery = False
        self._waiting_reason = "it has not answered yet"
        self._report: Report | None = None
        self._kv_events = Follower(self._report_profile)
        self._kv_sources: list[Source] = []

    @property
    def unavailable_reason(self) -> str:
        """Why the engine cannot serve requests, or "" if it can."""
        if self._monitor.failure:
            return self._monitor.failure.message
        return "" if self._profile else self._waiting_reason

    def configure(self, settings: SidecarSettings, link: LinkSettings) -> None:
        """Apply new values for the reloadable settings. Raises StartupError."""
        self._upstream.configure(settings)
        self._capacity = link.capacity

    async def describe(self) -> Profile:
        """Wait until the engine has started, and return its profile.

        A sleeping engine joins the fleet too, so that an operator can wake it.
        """
        while self._profile is None:
            try:
                await self.discover()
            except Failure as failure:
                if is_auth_error(failure):
                    raise StartupError(self._api_key_error()) from None
                if self._profile is not None:
                    self._monitor.set_failure(failure)
                    break
                if self._waiting_reason != failure.message:
                    self._waiting_reason = failure.message
                    log.info("waiting for %s: %r", self._upstream.address, failure.message)
                await asyncio.sleep(min(self._upstream.settings.probe_interval, _WAIT_SECONDS))
        return self._profile

    async def discover(self) -> None:
        """Detect the dialect and read the engine's state. Raises Failure unless it can serve."""
        dialect, dormant = Dialect(await detect(self._upstream), self._upstream), None
        try:
            await dialect.discovery.check_health()
        except Dormant as failure:
            dormant = failure
        await dialect.discovery.refresh()
        _check_models(dialect.discovery)
        self._stores_responses = await probe_capabilities(dialect)
        split = self._role in ("prefill", "decode")
        self._connector = (
            dialect.handoff.connector(self._registration)
            if split
            else KvConnector(dialect.requests, dialect.replies)
        )
        self._dialect, self._needs_discovery = dialect, False
        self._load.set_reader(dialect.load)
        self._monitor.may_block = dialect.discovery.may_block
        await self._report_state()
        self._kv_sources = await find_sources(dialect.discovery)
        if self._report:
            self._kv_events.follow(self._kv_sources, self._report)
        if dormant:
            raise dormant

    def registered(self, registration: Registration) -> None:
        """Apply a new registration, which may change the weights version or the paused state."""
        self._registration = registration
        if self._role in ("prefill", "decode"):
            self._connector = self._dialect.handoff.connector(registration)
        self._report_profile()
        if registration.is_paused:
            self._monitor.set_failure(Dormant(_PAUSED))

    async def watch(self, report: Report) -> None:
        self._report = report
        if self._profile:
            report.profile(self._profile)
        self._health_changed(self._monitor.failure)
        self._kv_events.follow(self._kv_sources, report)
        await first_to_end(self._monitor.run(), self._load.run(report.load))

    async def generate(self, attempt: Attempt) -> None:
        charged = reserve_memory(self._budget, attempt, size := attempt.size)
        watch = self._kv_events.watch(attempt)
        self._load.attempts.add(attempt)
        began_at = time.monotonic()

        def send() -> Awaitable[None]:
            if attempt.request.HasField("relay"):
                return self._relay(attempt)
            return Generation(self._dialect, self._connector, attempt, watch, size).run()

        try:
            await self._shared_cache.run(self._dialect.requests, attempt, send)
        except Aborted:
            # If the engine went to sleep, the retry must not be routed back to it.
            await self._monitor.probe()
            raise
        except Unreachable:
            attempt.ending.unsent = not (attempt.ending.retries or attempt.answered)
            # A crash also ends here: a request on a reused connection that breaks is sent again.
            attempt.ending.survived_seconds = max(self._monitor.healthy_at - began_at, 0)
            raise
        except Failure as failure:
            # If the engine crashed, the router must learn that before it retries the request.
            if failure.reason in (error.REASON_ENGINE_LOST, error.REASON_ENGINE_FAILED):
                await self._monitor.probe_briefly()
                attempt.ending.survived_seconds = max(self._monitor.healthy_at - began_at, 0)
            raise
        finally:
            self._load.attempts.discard(attempt)
            release_memory(self._budget, charged)
            if watch is not None:
                watch.end(attempt.computed_prompt)

    async def _relay(self, attempt: Attempt) -> None:
        assert self._report is not None
        leg, connector = attempt.leg, self._connector
        if attempt.request.relay.path == NATIVE_PATH:
            for model in self._dialect.discovery.models:
                if model.parent and local_name(model) == attempt.model:
                    await select_adapter(attempt, model.name)
        if leg and isinstance(connector, Concurrent) and attempt.request.relay.path == NATIVE_PATH:
            await generate_with_hand_off(connector, attempt, leg)
        # Other relayed requests run entirely on the decode engine.
        elif leg is None or leg.role != ROLE_PREFILL:
            await relay(self._upstream, attempt, self._report.holds)

    async def release(self, ticket: bytes, picked_up: bool) -> bool:
        return await self._connector.release(list(tickets_of(ticket).values()), picked_up)

    async def check(self) -> None:
        """Generate one token, trying a completion, a chat and embeddings until one succeeds."""
        if isinstance(failure := self._monitor.failure, Dormant):
            # A sleeping or paused engine would never answer the test request.
            raise Failure(error.REASON_UNAVAILABLE, failure.message)
        if failure and not self._dialect.discovery.models:
            raise failure
        if not self._connector.works_alone:
            await self._dialect.discovery.check_without_partner()
            return
        model = local_name(min(self._dialect.discovery.models, key=lambda each: each.cold))
        bodies: dict[str, Object] = {
            "completion": {"prompt": "Hello", "max_tokens": 1},
            "chat": {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 1},
            "embedding": {"input": "Hello"},
        }
        refusals = []
        for kind, body in bodies.items():
            try:
                data = await self._upstream.post(PATH_OF[kind], {"model": model} | body)
            except Failure as failure:
                if failure.reason not in (error.REASON_UNSUPPORTED, error.REASON_INVALID_REQUEST):
                    raise
                refusals.append(failure)
            else:
                raise_if_error(parse(data), data)
                return
        raise Failure(error.REASON_ENGINE_FAILED, refusals[0].message)

    async def clear_cache(self) -> None:
        async with self._monitor.suspended():
            await self._dialect.commands.clear_cache()

    async def clear_weights(self) -> None:
        async with self._monitor.suspended():
            await self._dialect.commands.clear_weights()

    async def update_weights(self, source: str) -> None:
        async with self._monitor.suspended():
            await self._dialect.commands.update_weights(source)
        # Some engines fail their health check while their weights are unloaded.
        await self._monitor.probe()

    async def load_adapter(self, name: str, source: str) -> None:
        """Load a LoRA adapter, unless it is already loaded from the same source."""
        listed = entries_of(await self._upstream.find("/v1/models"), "data")
        if not any((each.get("id"), each.get("root")) == (name, source) for each in listed):
            await self._dialect.commands.load_adapter(name, source)
        if not await self._lists_adapter(name):
            raise Failure(error.REASON_ENGINE_FAILED, f"the engine does not list {name!r}")

    async def unload_adapter(self, name: str) -> None:
        await self._dialect.commands.unload_adapter(name)
        if await self._lists_adapter(name):
            raise Failure(error.REASON_ENGINE_FAILED, f"the engine still lists {name!r}")

    async def refresh_profile(self) -> None:
        async with self._monitor.suspended():
            await self._dialect.discovery.refresh()
            _check_models(self._dialect.discovery)
            self._report_profile()

    async def _lists_adapter(self, name: str) -> bool:
        await self.refresh_profile()
        return any(model.name == name and model.parent for model in self._dialect.discovery.models)

    async def configure_shards(self, shards: Shards) -> None:
        await self._dialect.commands.configure_shards(shards)

    async def close(self) -> None:
        self._kv_events.stop()
        self._upstream.close()

    async def _probe(self) -> None:
        try:
            if self._needs_discovery:  # A different engine may be listening at the address now.
                await self.discover()
            else:
                await self._dialect.discovery.check_health()
                await self._refresh()
        except StartupError as problem:
            raise Failure(error.REASON_ENGINE_FAILED, str(problem)) from None
        except Failure as failure:
            if is_auth_error(failure):
                raise Failure(error.REASON_ENGINE_FAILED, self._api_key_error()) from None
            raise
        if self._registration and self._registration.is_paused:
            raise Dormant(_PAUSED)

    async def _refresh(self) -> None:
        try:
            await self._dialect.discovery.refresh()
        except Failure as failure:
            # If a healthy engine fails to list its models, keep the previous list. An
            # authentication error is not ignored, since /health needs no key and would hide it. An
            # unhealthy engine may have restarted with other weights, so it must describe itself.
            if is_auth_error(failure) or self._monitor.failure:
                raise
        _check_models(self._dialect.discovery)
        await self._report_state()

    async def _report_state(self) -> None:
        await self._load.poll()  # Read the load first, since the metrics may report the ranks.
        self._report_profile()

    def _needs_a_limit(self) -> bool:
        return not (self._capacity or self._dialect.discovery.capacity or self._monitor.failure)

    def _report_profile(self) -> None:
        before, self._profile = self._profile, self._current_profile()
        if self._report and self._profile != before:
            self._report.profile(self._profile)

    def _health_changed(self, failure: Failure | None) -> None:
        self._needs_discovery |= isinstance(failure, Unreachable)
        if self._report:
            self._report.health(failure.message if failure else "", isinstance(failure, Frozen))
        if failure:
            self.on_unhealthy(failure)

    def _api_key_error(self) -> str:
        return (
            f"the engine at {self._upstream.address} refuses the sidecar's key: "
            "set --upstream-api-key"
        )

    def _current_profile(self) -> Profile:
        dialect, connector = self._dialect, self._connector
        discovery = dialect.discovery
        split = self._role in ("prefill", "decode")
        capability, explanation = describe_resume_capability(dialect, connector.works_alone)
        for model in discovery.models:
            model.stores_no_responses = not self._stores_responses
        device_tokens = discovery.kv_memory_tokens
        return Profile(
            name=self._upstream.address.engine_name,
            kind=dialect.name,
            models=discovery.models,
            capacity=discovery.capacity,
            ranks=discovery.ranks,
            # The CPU tier holds copies of the accelerator's blocks, so the sizes do not add up.
            kv_memory_tokens=device_tokens and max(device_tokens, discovery.kv_offload_tokens),
            kv_device_tokens=device_tokens,
            weights_version=self._registration.weights_version if self._registration else "",
            instance=discovery.instance,
            transfers=connector.transfers(self._role == "prefill") if split else (),
            abilities=Abilities(
                resumes=bool(capability),
                reach=Reach.ValueType(capability),
                reach_reason=explanation,
                embeds=True,
                reports_cache=self._kv_events.is_exact,
                reads_json_messages=True,
                relay_paths=RELAYED,
                silent_when_plain=True,
                works_alone=connector.works_alone,
            ),
        )


def _check_models(discovery: Discovery) -> None:
    if not discovery.models:
        raise Failure(error.REASON_UNAVAILABLE, "the engine lists no model")
    try:
        for model in discovery.models:
            check_name(model.name)
    except Failure as failure:
        # The control plane would disconnect an engine with such a name, so report it here.
        raise StartupError(failure.message) from None
