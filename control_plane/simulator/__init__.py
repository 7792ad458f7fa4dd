"""A discrete-event simulator that runs the real control plane against simulated engines."""
