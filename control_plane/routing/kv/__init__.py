"""The model of a KV memory: what is in it, and how long that stays live."""
