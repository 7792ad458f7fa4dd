"""Python helpers for the protos: requests, deltas, failures and the inference interface."""
