"""Tags from names: their accuracy with and without examples, and their speed."""
