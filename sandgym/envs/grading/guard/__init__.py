"""The guard, which undoes or detects the cheats of code that runs inside its own tests."""
