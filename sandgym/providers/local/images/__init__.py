"""The images that are unpacked on this machine, and the overlays that sandboxes run on."""
