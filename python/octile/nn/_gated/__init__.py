"""Gated MLPs and experts, each as one autograd function around `gate_backward`."""
