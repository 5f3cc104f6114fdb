"""Ways to get a reply to a prompt: two HTTP APIs, and any command."""
