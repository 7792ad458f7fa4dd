"""An engine's HTTP server under the virtual clock: the simulator's engine, with slots and restarts.

Round robin calls it directly, and Tokenplane through `sidecar.py`.
"""

from dataclasses import replace

from control_plane.simulator.engine import VirtualEngine, Work


class Server:
    def __init__(self, load, clock):
        self._load, self._clock = load, clock
        #: Called when the server starts or stops listening.
        self.on_change = lambda: None
        #: For each request, what to call with its `Work` at its end, or with None if it breaks.
        self.waiting, self.running = {}, {}
        self.decoding = set()
        self._start()

    def submit(self, request, on_end, hidden_tokens=0):
        work = Work(replace(request, prompt_tokens=request.prompt_tokens + hidden_tokens))
        self.waiting[work] = on_end
        self._fill_slots()
        return work

    def cancel(self, work):
        self.waiting.pop(work, None)
        if work in self.running:
            self.running[work] = lambda work: None
            self._engine.cancel(work)

    @property
    def progress(self):
        """A value that changes while the engine completes steps, and not during a long one."""
        return self._clock.now() if self._engine._decode_run else self._engine._steps

    @property
    def queued(self):
        """The requests that lack a slot or KV memory."""
        return len(self.waiting) + sum(not work.pinned for work in self.running)

    def restart(self, grace, downtime):
        self.is_listening = False
        self.on_change()
        self._clock.call_later(grace, self._exit)
        self._clock.call_later(grace + downtime, self._start)

    def _start(self):
        load = self._load
        self._engine = VirtualEngine(load.settings, load.prefill_rate, self._clock, self)
        self.is_listening = True
        self.on_change()

    def _exit(self):
        broken, self.waiting, self.running = self.running | self.waiting, {}, {}
        self.decoding.clear()
        for on_end in broken.values():
            on_end(None)

    def _fill_slots(self):
        while self.waiting and len(self.running) < self._load.slots:
            work = next(iter(self.waiting))
            self.running[work] = self.waiting.pop(work)
            self._engine.submit(work)

    # EngineListener. An engine from before a restart may still call these.

    def computed(self, work):
        if work in self.running:
            self.decoding.add(work)

    def ended(self, work):
        if on_end := self.running.pop(work, None):
            self.decoding.discard(work)
            on_end(work)
            self._clock.call_later(0, self._fill_slots)

    def evicted(self, blocks):
        pass
