"""What to try next: the loop, proposers, prompts and model clients."""
