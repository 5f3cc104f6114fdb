"""Builds what a candidate asks of `load_inline`, outside the candidate's process."""
