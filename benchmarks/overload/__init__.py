"""Good answers against offered load, beside smg."""
