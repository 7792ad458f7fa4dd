"""Multiplexed gRPC streams: channels, framing, and connections to control plane replicas."""
