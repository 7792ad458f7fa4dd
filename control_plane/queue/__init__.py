"""The queue: owns every request that is waiting, whatever it waits for. See `scheduler.py`."""
