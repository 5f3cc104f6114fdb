"""What both ways of building share: compilers, flags, targets and confined commands."""
