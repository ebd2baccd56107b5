"""How well a bundle edits, measured as the paper does."""
