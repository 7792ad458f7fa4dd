"""gRPC streams that carry many requests: channels, frames, and the dialling of replicas."""
