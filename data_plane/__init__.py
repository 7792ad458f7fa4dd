"""The data plane: wire protocol, HTTP APIs, facade, engine SDK, sidecar and built-in engines."""
