"""What the operating system provides: worker processes, atomic output, and finding Node."""
