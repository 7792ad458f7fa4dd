"""Observability: metrics, the request log, traces, and the recent history of the fleet."""
