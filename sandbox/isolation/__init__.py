"""Keeps submitted code away from the machine and from other attempts."""
