"""AdminService across replicas: peer discovery, fan-out of calls, and merging of replies."""
