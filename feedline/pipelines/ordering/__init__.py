"""Orders as pure functions of positions. Saved states depend on every bit of them."""
