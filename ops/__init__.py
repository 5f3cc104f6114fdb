"""The kernel library. A starter carries a copy of it, so it imports nothing else of kernelloop's."""
