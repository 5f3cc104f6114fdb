"""Helpers around torch: nested values, operator modes, seeds and memory."""
