"""Training islands: runs that share no fast network, and merge their weights through a store."""
