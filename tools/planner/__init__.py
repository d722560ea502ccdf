"""Calibrates the planner: `sweep` times plans on a GPU, `fit` learns from that, `judge` scores."""
