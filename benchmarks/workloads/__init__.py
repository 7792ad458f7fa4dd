"""One workload a module: `async def run(plan, processes) -> Result`."""
