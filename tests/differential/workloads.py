"""Legitimate workloads, generated from a seed. None of their requests harms an engine."""

import itertools
from dataclasses import dataclass, field
from random import Random

from control_plane.simulator.settings import SimulateSettings
from control_plane.simulator.trace import TracedRequest

BLOCK = 512


@dataclass(eq=False)
class Ask:
    request: TracedRequest
    #: Seconds after the start, or after the same client's previous answer.
    pause: float
    stream: bool = True
    #: Prefill work that the prompt's text does not show, as that of an image.
    hidden_tokens: int = 0
    #: Whether its client gives up if the answer takes far longer than on the bare engines.
    is_interactive: bool = False


@dataclass
class Restart:
    engine: int
    at: float
    #: For how long running requests go on after the engine has stopped listening.
    grace: float
    downtime: float


@dataclass
class Workload:
    rng: Random
    engines: int = 1
    #: The requests that an engine runs at once, and whether it states that as its capacity.
    slots: int = 32
    states_capacity: bool = True
    prefill_rate: float = 10_000
    #: Fields of `SimulateSettings`.
    hardware: dict = field(default_factory=dict)
    #: Each client sends its requests one after another.
    clients: list = field(default_factory=list)
    restarts: list = field(default_factory=list)
    _blocks: itertools.count = field(default_factory=itertools.count)

    @property
    def settings(self):
        return SimulateSettings(**{"block_tokens": BLOCK, "step_time": 0.05} | self.hardware)

    def ask(self, pause, prompt_tokens, seconds, prefix=(), **how):
        """A request whose answer takes about `seconds` to decode."""
        new = itertools.islice(self._blocks, -(-prompt_tokens // BLOCK) - len(prefix))
        output = max(int(seconds / self.settings.step_time), 1)
        return Ask(TracedRequest(0, prompt_tokens, output, (*prefix, *new)), pause, **how)

    def add(self, *ask, **how):
        self.clients.append([self.ask(*ask, **how)])

    def add_chats(self, count, within, **how):
        for _ in range(count):
            self.add(self.rng.uniform(0, within), self.rng.randint(50, 1000), 2, **how)

    def add_agent(self, tokens, turns):
        rng, asks, prefix = self.rng, [], ()
        for _ in range(turns):
            asks.append(self.ask(rng.uniform(1, 15), tokens, rng.uniform(0.5, 4), prefix))
            prefix, tokens = asks[-1].request.blocks[:-1], tokens + rng.randint(20, 300)
        self.clients.append(asks)


def burst(load):
    """A script sends minutes' worth of work within seconds."""
    rng = load.rng
    load.engines, load.slots = rng.randint(1, 3), rng.choice((4, 32))
    seconds, spread, streamed = rng.uniform(2, 20), rng.choice((0, 5, 30)), rng.random()
    for _ in range(rng.randint(100, 500)):
        length = seconds * rng.uniform(0.5, 1.5)
        load.add(rng.uniform(0, spread), 200, length, stream=rng.random() < streamed)


def one_slot(load):
    rng = load.rng
    load.engines, load.slots, load.prefill_rate = rng.randint(1, 2), 1, rng.choice((30, 500))
    for _ in range(rng.randint(2, 8)):
        tokens, seconds = rng.choice((100, 2000, 25_000)), rng.choice((35, 200))
        load.add(rng.uniform(0, 60), tokens, seconds, stream=rng.random() < 0.7)


def long_prefills(load):
    """Prefills take far longer than their text explains, and may pause all other streams."""
    rng = load.rng
    load.engines = rng.randint(1, 4)
    load.hardware["chunk_tokens"] = rng.choice((2048, 10**7))
    load.add_chats(60, within=200)
    for _ in range(rng.randint(0, 6)):
        load.add(rng.uniform(0, 60), 300, 100)
    for _ in range(rng.randint(1, 3)):
        tokens, hidden = rng.choice(((300, 150_000), (300, 600_000), (100_000, 500_000)))
        load.add(rng.uniform(30, 90), tokens, 3, hidden_tokens=hidden, stream=rng.random() < 0.7)


def long_unary(load):
    rng = load.rng
    load.engines, load.slots = rng.randint(1, 3), rng.choice((2, 32))
    load.add_chats(20, within=300)
    for _ in range(rng.randint(1, 6)):
        load.add(rng.uniform(0, 60), 500, rng.choice((60, 700, 2000)), stream=False)


def rolling_restart(load):
    """All engines shut down gracefully in turn, or two of them are killed."""
    rng = load.rng
    load.engines, grace, apart = rng.randint(2, 4), rng.choice((0, 3, 30)), rng.choice((10, 40))
    for engine in range(load.engines if grace else 2):
        load.restarts.append(Restart(engine, 10 + engine * (grace + apart), grace, apart * 0.8))
    load.add_chats(rng.choice((0, 40)), within=150)
    for _ in range(rng.randint(4, 12)):
        load.add(rng.uniform(0, 20), 500, rng.choice((30, 90)), stream=rng.random() < 0.3)


def chats_among_agents(load):
    """The agents' conversations need about as much KV memory as there is, or twice as much."""
    rng = load.rng
    load.engines = rng.randint(1, 2)
    load.hardware["cache_tokens"] = 100_000
    for _ in range(load.engines * rng.choice((4, 8))):
        load.add_agent(rng.randint(21_000, 24_000), rng.randint(5, 25))
    load.add_chats(10, within=150, is_interactive=True)


def chats_among_agents_with_a_tier(load):
    chats_among_agents(load)
    load.hardware |= {"tier_tokens": 300_000, "announce_tier": load.rng.random() < 0.5}


KINDS = (
    burst,
    one_slot,
    long_prefills,
    long_unary,
    rolling_restart,
    chats_among_agents,
    chats_among_agents_with_a_tier,
)


def kind_of(seed):
    return KINDS[seed % len(KINDS)]


def workload_of(seed):
    load = Workload(rng := Random(seed), states_capacity=rng.random() < 0.5)
    kind_of(seed)(load)
    return load
