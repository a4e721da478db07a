"""Gift cards that a chain of stores shares."""
