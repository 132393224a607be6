"""Choose the inputs that an artifact is tried on: their sizes, and values that suit their roles."""
