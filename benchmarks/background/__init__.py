"""Interactive latency while background work fills the fleet, simulated and beside smg."""
