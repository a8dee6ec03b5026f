"""From groups of episodes to new weights."""
