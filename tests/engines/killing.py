"""kill -9 in mid-answer."""

import signal

from tests.engines.client import ask


async def answer_through_a_kill(rig, mortal, heir, body):
    """Kill all processes of the engine that has begun the answer. It is frozen until then."""
    same = {"weights_version": "1"}  # Each server may have its own copy of the model.
    await rig.attach(mortal, **same)

    async def kill(outcome):
        if len(outcome.text) > 8 and mortal.returncode is None:
            mortal.signal_all(signal.SIGSTOP)
            await rig.attach(heir, **same)
            mortal.signal_all(signal.SIGKILL)
            mortal.wait()

    outcome = await ask(rig, body | {"stream": True}, kill)
    assert mortal.returncode == -signal.SIGKILL
    return outcome
