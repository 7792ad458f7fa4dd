"""The long-running processes, which assemble the control plane, the facade and the engines."""
