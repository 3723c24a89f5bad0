"""Side-by-side comparisons on this machine's cores. docs/performance.md has the method and the figures."""
