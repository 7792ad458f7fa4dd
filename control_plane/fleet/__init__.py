"""The lowest floor: the attached engines, their links and their health."""
