"""Lossless conversion between OpenAI API JSON and protobuf."""
