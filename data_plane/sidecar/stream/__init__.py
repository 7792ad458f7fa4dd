"""The request path: sending an attempt to the engine, and passing its reply to the router."""
