"""One result, shown as text, JSON or HTML."""
