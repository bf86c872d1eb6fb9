"""The default run on a few hundred images: what it shows, beside what is true."""
