"""The process that runs the problem. It owns the input seed, the true answers and the clock."""
