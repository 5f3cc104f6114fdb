"""What an output should be, and how far from that it may lie."""
