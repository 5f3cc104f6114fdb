"""This machine's devices, their locks, and the toolkit's programs."""
