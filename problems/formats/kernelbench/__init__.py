"""KernelBench's format."""
