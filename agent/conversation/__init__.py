"""Conversations in which a model works with tools. All their state is in the run's history."""
