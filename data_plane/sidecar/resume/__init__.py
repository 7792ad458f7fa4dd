"""Continuing an interrupted answer on another engine. `rewrite.py` is the entry point."""
