"""The `tokenplane` command: its settings, its processes and its operating commands."""
