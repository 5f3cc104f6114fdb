"""Copied into every captured folder, so that it runs without kernelloop. It imports nothing else of ours."""
