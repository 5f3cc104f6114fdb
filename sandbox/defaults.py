"""Defaults that `--help` shows, and so must be quick to import."""

TIMEOUT_SECONDS = 180.0
