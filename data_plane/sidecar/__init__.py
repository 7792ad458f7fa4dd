"""The sidecar: it puts an engine that speaks HTTP into the fleet."""
