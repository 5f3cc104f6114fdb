"""Short pages on techniques. Each folder of `topics/` has a page, a problem, and a kernel that shows the technique."""
