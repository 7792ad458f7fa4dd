"""Who may call: client keys, teams, secrets and certificates."""
