"""The parts of a dialect, which is everything that the sidecar must know about one kind of engine.

Each part is a base class that behaves like a plain OpenAI-compatible server. A package under
`engines/` subclasses only the parts in which its engine differs.
"""
