"""How much background work each target can take without delaying interactive requests.

Interactive requests are placed as if background attempts did not exist: a `BackgroundLease` counts
towards no capacity, backlog or KV memory model. The queue then preempts what is in the way.

`Spare` combines four limits for one target, and `SpareCapacity` keeps one for each:

    slots.py      the attempts that the engine runs at once, stated or learned from its gauges
    steps.py      the batch size up to which its decode steps stay fast
    prefills.py   how often a background prefill may stall it
    kv_budget.py  the KV memory that can be written without evicting a live conversation
"""
