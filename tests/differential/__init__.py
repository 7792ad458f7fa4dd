"""Whatever completes on bare engines behind round robin must complete through Tokenplane."""
