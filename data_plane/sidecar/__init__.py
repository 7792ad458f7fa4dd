"""The sidecar: it connects an HTTP inference engine, such as vLLM, to the fleet.

`engine.py` is the entry point. Each package imports only the packages listed after it:

    managed   sidecars that run inside the router's process
    stream    the request path, from an attempt to the engine and back
    probe     health, load, resume capability and KV cache events
    resume    continuing an answer that another engine began
    engines   one package per kind of engine
    handoff   KV transfer from a prefill engine to a decode engine
    parts     the base classes that each engine's package overrides
    upstream  one engine as an HTTP server
    http      the HTTP/1.1 client
"""
