"""Routing: which engine, or prefill/decode pair, should serve a request.

`state.py` keeps what is known about the fleet, and `placement.py` is the decision, as a pure
function of that state. Routing never waits and sets no timers: the `queue` package does that.
"""
