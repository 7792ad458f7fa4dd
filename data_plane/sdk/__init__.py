"""The engine's side of its links to the control plane. `tokenplane.sdk` exports the public API."""
