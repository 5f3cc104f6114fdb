"""A confined process that runs a user's whole model: to profile it, to time it, and to compare its outputs."""
