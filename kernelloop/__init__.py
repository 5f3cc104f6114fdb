"""Turns a PyTorch reference into a faster kernel that its user can trust."""
