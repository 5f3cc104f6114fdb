"""What the larger commands do with their arguments."""
