"""Compares stock vLLM with vLLM and the plugin. See docs/engines.md."""
