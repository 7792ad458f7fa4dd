"""Authentication and encryption: API keys, teams, secrets and TLS certificates."""
