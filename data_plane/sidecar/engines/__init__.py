"""One package per kind of engine. Each exports a `SPEC` that lists the engine's parts.

To add an engine, create its package here, subclass the `parts` in which it differs from a plain
OpenAI-compatible server, and add the package's name to `DialectName` in `sidecar/settings.py`.
"""
