"""Writes a kernel to a folder that works without kernelloop."""
