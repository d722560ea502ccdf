"""Octile inside serving engines. The package `octile_plugins` decides when these are imported."""
