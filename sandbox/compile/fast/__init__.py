"""The fast path: the same library as torch's own build gives, in seconds."""
