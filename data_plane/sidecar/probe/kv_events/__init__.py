"""Following the KV events of vLLM and SGLang, so that the prefix index is exact."""
