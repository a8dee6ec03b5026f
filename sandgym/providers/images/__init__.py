"""Task images: named by their content, and built or pulled once."""
