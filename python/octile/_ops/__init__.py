"""The public operations."""
