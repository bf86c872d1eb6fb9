"""Tags as photo managers and people keep them: in XMP, in text files, and in a table."""
