"""Utilities for every process: settings, clock, backoff, memory budget and task helpers."""
