"""The gRPC services: all the I/O of the control plane."""
