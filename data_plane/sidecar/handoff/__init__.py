"""KV hand-off from a prefill engine to a decode engine.

The router sends one `Leg` of the request to each engine's sidecar, and a `KvConnector` turns that
into HTTP requests. The connectors here serve several kinds of engine. Those for a single kind are
in its package under `engines/`.
"""
