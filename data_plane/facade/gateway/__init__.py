"""REST under /api/v1, made from the HTTP rules in the protos, as grpc-gateway would serve it."""
