"""What only trainable layers need: recipes, gradients, and other ways to come by FP8 weights."""
