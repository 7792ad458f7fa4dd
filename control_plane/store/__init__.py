"""State that outlives a request: stored responses, and what replicas share through Valkey."""
