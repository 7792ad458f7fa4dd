"""Health: judges engines and requests from what happens to attempts.

`monitor.py` takes the events. The verdicts on an engine are in `Engine.health`, which routing only
reads, and those on a request are in its `RequestHealth`. Each rule has its own file:

    breaker.py      engines that keep failing
    saturation.py   engines that have more work than they can start
    stalls.py       engines that hang
    crashes.py      which failed attempts count as a crash
    trials.py       which request caused the crashes
    poison.py       the requests that are refused for it
"""
