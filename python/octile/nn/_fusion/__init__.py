"""Fewer launches in the modules around converted layers."""
