"""The worker's side of an attempt. It starts and serves confined processes, and runs no submitted code."""
