"""What both planes share: frames, streams, errors, secrets and channels."""
