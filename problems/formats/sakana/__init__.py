"""Sakana's formats."""
