"""What the protos mean in Python: requests, deltas, failures and the inference interface."""
