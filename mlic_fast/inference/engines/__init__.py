"""From pictures to features: the extractors, and the choice among them."""
