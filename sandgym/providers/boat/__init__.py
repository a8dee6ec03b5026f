"""Sandboxes as Docker containers in pooled Boat VMs."""
