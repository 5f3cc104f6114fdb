"""The checks of a candidate, and the diagnosis of a wrong one."""
