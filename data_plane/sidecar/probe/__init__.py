"""Monitoring an engine: its health, load, resume capability and KV cache contents."""
