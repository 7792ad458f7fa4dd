"""The ways in which engines move KV, one file for each. `shared` is the base of the others."""
