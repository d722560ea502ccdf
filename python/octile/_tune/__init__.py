"""`octile.tune`: finds the fastest plans by measuring them."""
