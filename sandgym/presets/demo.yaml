# A stock 135M model learns small shell and Python chores by RL alone, in minutes on two cores.
model: HuggingFaceTB/SmolLM2-135M-Instruct
tasks: starter
agent:
  name: bash
  system: You work in a Linux shell. Answer with one command in a code block.
  examples:
    - Write a Python script sum.py that prints 2 + 3.
    - "```bash\necho 'print(2 + 3)' > sum.py\n```"
    - Read todo.txt, then create the folder that it names.
    - "```bash\ncat todo.txt\n```"
    - photos
    - "```bash\nmkdir photos\n```"
limits:
  turns: 3
  tokens_per_turn: 28
  observation_bytes: 120
  command_seconds: 2
concurrency: 50
steps: 30
groups_per_step: 5
group_size: 8
learner:
  lr: 2.0e-5
  micro_batch_tokens: 640
eval:
  count: 100
eval_every: 10
