"""Loading and saving transformers' models. Only this package imports transformers."""
