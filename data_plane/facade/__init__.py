"""The HTTP facade, which serves the OpenAI-compatible API in front of InferenceService."""
