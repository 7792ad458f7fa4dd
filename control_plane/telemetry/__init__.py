"""What a control plane shows of its work: metrics, the request log and traces."""
