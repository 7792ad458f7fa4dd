"""Files of requests, and the batches that run them as background work."""
