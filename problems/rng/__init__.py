"""Random draws: recording, replaying and diagnosing them, and testing distributions."""
