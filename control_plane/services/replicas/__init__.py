"""AdminService over all replicas: finding the others, asking them, and joining their replies."""
