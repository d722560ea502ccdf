"""The compiled library, and how a call reaches it from each framework."""
