"""Copied into every captured folder, so that it runs without kernelloop. Only `recording` imports more of ours."""
