# The demo with a critic in place of the group's baseline. Every episode is trained, so a step takes longer.
extends: demo
algorithm: ppo
steps: 12
eval_every: 6
