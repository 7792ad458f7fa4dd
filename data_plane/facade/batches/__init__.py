"""OpenAI's Files and Batches APIs, and the translation of a batch's lines."""
