"""Golden files: recorded inputs and outputs, against which a model or an artifact is checked later."""
