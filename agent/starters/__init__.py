"""Kernels for the usual parts of a transformer. Each is only a proposal, until it passes on the user's own module."""
