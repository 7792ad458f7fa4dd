"""All that decides: registry, ledger, routing, queue, retries and hand-off. It knows no HTTP."""
