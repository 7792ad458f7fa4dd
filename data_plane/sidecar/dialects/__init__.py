"""What differs from engine to engine, one file for each. `openai` is the base of the others."""
