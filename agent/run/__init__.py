"""The loop, and the work that it has underway."""
