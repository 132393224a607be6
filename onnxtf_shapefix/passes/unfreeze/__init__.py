"""Free dims that tracing froze into constants. docs/frozen-lengths.md explains the method."""
