"""Accepts the JWTs of an OpenID Connect provider as API keys."""
