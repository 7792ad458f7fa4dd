"""The HTTP facade: OpenAI's API in front of InferenceService."""
