"""What review, serve and the mark for unfamiliar pictures achieve."""
