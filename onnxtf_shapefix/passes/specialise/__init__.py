"""From one dynamic model to several of fixed shapes, which together still serve any length."""
