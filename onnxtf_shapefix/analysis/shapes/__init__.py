"""Every dim, and every value of a shape tensor, as an expression of the input dims."""
