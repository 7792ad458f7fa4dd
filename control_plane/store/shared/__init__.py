"""What replicas share through Valkey or Redis. docs/replicas.md has the format."""
