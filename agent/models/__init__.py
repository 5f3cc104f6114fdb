"""Ways to get a reply to a prompt: three HTTP APIs, and any command."""
