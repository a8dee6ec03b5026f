"""What the agent faces: tasks, where they come from, and how they are graded."""
