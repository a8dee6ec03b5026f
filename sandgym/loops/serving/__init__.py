"""Starting the models that a run samples from or scores with: the policy, co-players and the teacher."""
