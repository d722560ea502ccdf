"""Tools for those who work on Octile. They are not part of the package."""
