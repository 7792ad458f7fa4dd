"""All that carries tokens: the wire, the HTTP APIs, facade, engine SDK, sidecar and engines."""
