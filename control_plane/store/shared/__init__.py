"""State that replicas share through Valkey or Redis. docs/replicas.md describes the format."""
