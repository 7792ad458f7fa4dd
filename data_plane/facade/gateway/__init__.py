"""The REST gateway at /api/v1. It serves the protos' HTTP rules the way grpc-gateway does."""
