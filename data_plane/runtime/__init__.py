"""What every process has: its settings, its clock, its backoff and its races between tasks."""
