"""Ways to come up with the next candidate."""
