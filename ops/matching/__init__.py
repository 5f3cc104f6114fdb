"""Finds the library's operators in what a module computes. None of this is shipped."""
