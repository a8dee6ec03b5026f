"""For --worker-extension-cls: importing this puts the socket under vLLM's NCCL engine."""

import torch
import wire
from vllm.distributed.weight_transfer import nccl_engine

nccl_engine.worker_init_process_group = wire.join
torch.cuda.current_stream = lambda: None
torch.accelerator.synchronize = lambda: None


class Extension:
    pass
