"""Connects studies of whole models to the service: their backend, and where they run."""
