"""The control plane's gRPC services, which do all of its network I/O."""
