# The demo, sampled by a vLLM server that sandgym starts. With no GPU, `make vllm` builds one for the CPU.
extends: demo
engine: vllm
limits:
  context: 1024
steps: 12
eval_every: 6
