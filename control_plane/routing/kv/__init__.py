"""Routing by KV memory: what is in each, how long it stays live, and who waits for room."""
