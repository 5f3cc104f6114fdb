"""GPU MODE's format."""
