"""Models whose outputs change beyond any tolerance when a weight changes by 1 ULP, as a vocoder's do."""
