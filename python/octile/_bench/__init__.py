"""The benchmark behind `octile bench`. docs/performance.md describes its method."""
