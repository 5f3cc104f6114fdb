"""A plain function with example inputs."""
