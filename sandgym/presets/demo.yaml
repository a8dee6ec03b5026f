# A stock 135M model learns small shell and Python chores by RL alone, in minutes on two cores.
model: HuggingFaceTB/SmolLM2-135M-Instruct
dtype: float32
engine: embedded
tasks: starter
agent:
  name: bash
  system: You work in a Linux shell. Answer with one command in a code block.
  examples:
    - Show memo.txt, then print the file that it names.
    - "```bash\ncat memo.txt\n```"
    - list.txt
    - "```bash\ncat list.txt\n```"
    - Create pet.py, a script that prints "dog".
    - "```bash\necho 'print(\"dog\")' > pet.py\n```"
    - Read todo.txt, then create the file that it names.
    - "```bash\ncat todo.txt\n```"
    - plan.txt
    - "```bash\ntouch plan.txt\n```"
    - Write a Python script greet.py that prints "hello".
    - "```bash\necho 'print(\"hello\")' > greet.py\n```"
limits:
  turns: 3
  tokens_per_turn: 28
  observation_bytes: 120
  command_seconds: 2
sampling:
  temperature: 0.8
concurrency: 50
steps: 20
groups_per_step: 5
group_size: 8
max_refills: 0
learner:
  lr: 2.0e-5
  warmup_steps: 3  # a full first step for the delete kind would drown out the look-first kind's cat
  final_lr_ratio: 0.25
  micro_batch_tokens: 640
eval:
  count: 100
eval_every: 5
