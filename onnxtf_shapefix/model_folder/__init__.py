"""A downloaded folder as one model: which of its graphs to take, and what its configs say of their sizes."""
