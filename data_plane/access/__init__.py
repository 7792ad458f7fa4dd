"""Who may call: client keys, secrets and the TLS settings."""
