"""Captured folders."""
