"""What each team has used, and what it may still use."""
