"""Calls that are made from a seed, each with its exact answer and its own poisoned memory."""
