"""Sidecars that run inside the router's process, for configured or self-registered engines."""
