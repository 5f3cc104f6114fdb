"""Decides whether a module and a call are the ones that were verified."""
