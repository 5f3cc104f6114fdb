"""The rules of the service: what is accepted, from whom, and how it is stored."""
