"""The engine side of a link. `tokenplane.sdk` exports the public names."""
