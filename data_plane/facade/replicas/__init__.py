"""A separate facade's client of the control plane's replicas."""
