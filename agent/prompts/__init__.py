"""Prompt templates, and the text that goes into them."""
