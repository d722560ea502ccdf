"""Other libraries' interfaces, as thin layers over Octile's."""
