"""All that carries tokens: transport, OpenAI codec, facade, engine SDK, sidecar and engines."""
