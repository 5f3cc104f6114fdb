"""From a whole model to a faster one: profile it, search for kernels where the time is, and keep those that pay."""
