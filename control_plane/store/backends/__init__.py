"""The databases that can hold the store. docs/reference/store.md describes their formats."""
