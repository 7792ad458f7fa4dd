"""Who is eligible, who is preferred, who is picked, and who waits."""
