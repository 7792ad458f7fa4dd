"""An engine that speaks the link's frames over a wire with delays, and can be made to fail."""

import json

from data_plane.contract.deltas import TOOL_ARGUMENTS, as_choice
from data_plane.contract.failure import Failure
from data_plane.contract.poison import PoisonTable
from tests.faults.answers import answer, position_of, take_in
from tests.faults.wire import Wire
from tokenplane.v1 import error_pb2 as error
from tokenplane.v1.engine_pb2 import AttachRequest, AttachResponse, Hello
from tokenplane.v1.output_pb2 import Choice, Output
from tokenplane.v1.profile_pb2 import (
    REACH_BETWEEN_CALLS,
    REACH_INSIDE_CALLS,
    REACH_REASONING,
    ROLE_PREFILL,
    Abilities,
    Model,
    Profile,
    Transfer,
)
from tokenplane.v1.step_pb2 import End, Event, Reserved, Step

STEP = 0.05


class Work:
    def __init__(self, start, engine):
        self.start = start
        self.paused = self.stalled = False
        self.prefill_steps = 2
        request, body = start.request, start.request.chat
        take = engine.world.rng.randrange(10**6) if body.sampling.temperature else 0
        #: By choice: its tokens, and how many of them are done.
        self.tokens = {x: answer(request, engine.version, x, take) for x in range(body.sampling.n)}
        self.positions = dict.fromkeys(self.tokens, 0)
        for progress in body.resume.choices:
            _check_reach(progress, engine.reach)
            index, begun_as = progress.index, take_in(str(progress))
            if begun_as is not None:
                self.tokens[index] = answer(request, engine.version, index, begun_as)
            self.positions[index] = position = position_of(progress, self.tokens[index])
            assert list(progress.token_ids) in ([], list(range(position))), "tokens: wrong ids"
            if progress.finish_reason:
                del self.positions[index]


def _check_reach(progress, reach):
    calls, needed = json.loads(progress.tool_calls_json or "[]"), 1
    if progress.reasoning:
        needed = REACH_REASONING
    if calls and not progress.finish_reason:
        is_whole = calls[-1]["function"]["arguments"].endswith("}")
        needed = REACH_BETWEEN_CALLS if is_whole else REACH_INSIDE_CALLS
    assert needed <= reach, f"tokens: an engine of reach {reach} got {progress}"


class FaultyEngine:
    """One life of an engine. A hung one still sends heartbeats, and a frozen one does not."""

    def __init__(self, world, name, role, version, together):
        self.world, self.name, self.version = world, name, version
        self.reach = world.rng.choice(world.reaches)
        self.capacity = world.rng.choice((0, 2, 5))
        self.alive = True
        self.frozen = self.hung = self.drained = False
        self.poison = PoisonTable(world.clock.now)
        self.profile = Profile(
            name=name,
            role=role,
            models=[Model(name="m")],
            capacity=self.capacity,
            weights_version=version,
            abilities=Abilities(resumes=self.reach > 0, reach=self.reach, works_alone=not together),
            transfers=[Transfer(method="kv", together=together, contact=name)],
        )
        #: The latest with each replica, by its number.
        self.sessions = {}
        for number in range(len(world.replicas)):
            self.connect(number)

    def connect(self, number):
        replica = self.world.replicas[number]
        if self.alive and not self.frozen and replica.alive:
            if number in self.sessions:
                self.sessions[number].end_here()
            self.sessions[number] = session = Session(self, replica.plane)
            self.world.sessions.append(session)

    @property
    def open_sessions(self):
        return [each for each in self.sessions.values() if each.alive]

    def die(self):
        """The engine may be back under its name before a control plane has noticed its loss."""
        self.alive, lost = False, Failure(error.REASON_ENGINE_LOST, "killed")
        for session in self.open_sessions:
            session.end_here()
            late = self.world.rng.uniform(0.01, 0.5 if self.world.stormy else 0.03)
            self.world.clock.call_later(late, lambda session=session: session.link.close(lost))

    def pause(self, seconds):
        """Compute nothing for a while. A sidecar may report that as a freeze."""

        def report(frozen):
            condition = {"drained": self.drained, "trouble": "silent" * frozen, "frozen": frozen}
            self.tell_all(condition=condition)

        def go_on():
            self.hung = False
            report(frozen=False)

        self.hung = True
        report(frozen=self.world.rng.random() < 0.7)
        self.world.clock.call_later(seconds, go_on)

    def tell_all(self, **beat):
        for session in self.open_sessions:
            session.send(heartbeat=beat)


class Session:
    """An engine's end of one link. Held KV here never expires by itself."""

    def __init__(self, engine, plane):
        self.engine, self.world, self.name = engine, engine.world, engine.name
        self.running, self.reserved, self.held = {}, set(), set()
        self.ended = []
        self.alive = True
        self.last_frame = self.world.clock.now()
        hello = Hello(protocol_version=1, profile=engine.profile, confirms_trials=True)
        beat = {"condition": {"drained": engine.drained}, "poison": engine.poison.entries()}
        self.link = plane.attach(AttachRequest(hello=hello, heartbeat=beat))
        self.seen_as = plane.registry.engines[self.name]
        self.up, self.down = Wire(self.world, self.link.receive), Wire(self.world, self.receive)
        self.flush()
        self.world.clock.call_later(self.world.rng.uniform(0, STEP), self.step)

    def flush(self):
        for frame in self.link.outbox.frames():
            self.down.send(frame)
        if self.link.ending:
            self.world.clock.call_later(0.2, self.end_here)
        else:
            self.link.outbox.when_ready(lambda: self.world.clock.call_later(0, self.flush))

    def end_here(self):
        """What it has already written still arrives, as late frames."""
        self.alive = False
        self.down.cut = True

    def partition(self):
        """Neither end of the link is notified."""
        self.end_here()
        self.up.cut = True

    def send(self, **fields):
        self.last_frame = self.world.clock.now()
        self.up.send(AttachRequest(**fields).SerializeToString())

    def end(self, id, end):
        self.running.pop(id, None)
        self.ended.append(id)
        self.send(step=Step(events=[Event(id=id, end=end)]))

    def receive(self, data):
        if self.engine.frozen:
            return
        frame = AttachResponse.FromString(data)
        for id in frame.cancels:
            self.running.pop(id, None)
            self.reserved.discard(id)
            self.held.discard(id)
            self.ended.append(id)
        for reserve in frame.reserves:
            if reserve.id not in frame.cancels and self.admits(reserve.id):
                self.reserved.add(reserve.id)
                self.send(step=Step(events=[Event(id=reserve.id, reserved=Reserved())]))
        for start in frame.starts:
            may_refuse = self.world.refuses_resumes and start.request.chat.HasField("resume")
            if may_refuse and self.world.rng.random() < 0.1:
                self.reserved.discard(start.id)
                self.end(start.id, Failure(error.REASON_CANNOT_RESUME, "planted").end())
            elif start.trial_seconds and self.has_others_trial():
                self.reserved.discard(start.id)
                self.end(start.id, Failure(error.REASON_BUSY, "a trial runs").end())
            elif start.id in self.reserved or self.admits(start.id):
                self.reserved.discard(start.id)
                self.running[start.id] = Work(start, self.engine)
                self.world.saw_start(start)
                if start.trial_seconds:
                    self.send(step=Step(events=[Event(id=start.id, reserved=Reserved())]))
                if self.world.rng.random() < 0.5:
                    self.send(step=Step(events=[Event(id=start.id, accepted={})]))
        for id in {*frame.pauses, *frame.unpauses} & self.running.keys():
            self.running[id].paused = id in frame.pauses
        for release in frame.releases:
            self.held.discard(release.id)
        if news := self.engine.poison.merge(frame.poison):
            self.engine.tell_all(poison=news)
        for command in frame.commands:
            if not command.HasField("check"):
                self.engine.drained = command.HasField("drain")
                self.engine.tell_all(condition={"drained": self.engine.drained})
            if not (command.HasField("check") and self.engine.hung):
                self.send(results=[{"id": command.id}])

    def has_others_trial(self):
        others = [each for each in self.engine.open_sessions if each is not self]
        return any(work.start.trial_seconds for each in others for work in each.running.values())

    def admits(self, id):
        engine = self.engine
        taken = sum(len(each.running) + len(each.reserved) for each in engine.open_sessions)
        full = 0 < engine.capacity <= taken
        if full or engine.drained or (self.world.stormy and self.world.rng.random() < 0.05):
            self.end(id, Failure(error.REASON_BUSY, "busy").end())
            return False
        return True

    def step(self):
        if not self.alive or self.engine.frozen:
            return
        self.world.clock.call_later(STEP, self.step)
        if not self.running and self.world.clock.now() - self.last_frame <= 0.4:
            return
        step = Step()
        for id, work in list(self.running.items()):
            if work.stalled or work.paused or self.engine.hung:
                continue
            # The SDK lets the confirmation of a trial go out first.
            if work.start.request.chat.user == "poison" and not (
                work.start.trial_seconds and work.prefill_steps == 2
            ):
                self.world.poisoned(self.engine)
                return
            if work.prefill_steps:
                work.prefill_steps -= 1
            elif work.start.leg.role == ROLE_PREFILL:
                self.held.add(id)
                self.end(id, End(ticket=b"ticket"))
            else:
                self.decode(id, work, step)
        if step.ByteSize():
            self.send(step=step)
        elif self.world.clock.now() - self.last_frame > 0.4:
            self.send(heartbeat={})

    def decode(self, id, work, step):
        if not work.positions:
            del self.running[id]
            self.ended.append(id)
            step.events.add(id=id, position=len(step.ids), end=End(usage={"total_tokens": 1}))
        for index, position in list(work.positions.items()):
            if position == len(work.tokens[index]):
                del work.positions[index]
                choice = Choice(index=index, finish_reason="length")
            else:
                work.positions[index] += 1
                kind, text, is_name = work.tokens[index][position]
                choice = as_choice(text, [position], kind, index)
                if is_name:
                    call = {"index": kind - TOOL_ARGUMENTS, "id": f"{self.name}.{id}"}
                    choice.tool_calls_json = json.dumps([call | {"function": {"name": text}}])
                elif not index:
                    step.ids.append(id)
                    step.texts.append(text)
                    step.token_ids.append(position)
                    step.kinds.append(kind)
                    continue
            step.events.add(id=id, position=len(step.ids), output=Output(choices=[choice]))
