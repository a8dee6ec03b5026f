"""What ties the parts together."""
