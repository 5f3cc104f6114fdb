"""What is right: problem formats, built-in problems, comparison and random-stream analysis."""
