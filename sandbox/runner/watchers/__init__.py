"""What can be put around a call, to see what its results alone would not show."""
