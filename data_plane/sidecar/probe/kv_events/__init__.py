"""Subscribes to the KV cache events of vLLM and SGLang, to keep the router's prefix index exact."""
