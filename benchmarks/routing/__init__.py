"""Routing against the published rules: under the virtual clock, and live."""
