"""Results, in the terminal and as files."""
