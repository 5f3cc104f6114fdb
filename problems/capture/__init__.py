"""Turns a user's own module into a problem folder."""
