"""Request lifecycle: model lookup, attempts, retries and completion. Start with `job.py`."""
