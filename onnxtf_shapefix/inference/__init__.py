"""Load converted models into this process, and generate with them."""
