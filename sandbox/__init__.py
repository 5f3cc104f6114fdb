"""One attempt: isolation, compiling, running, timing and the verdict."""
