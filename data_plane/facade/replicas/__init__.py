"""The client that a standalone facade uses to reach the control plane replicas."""
