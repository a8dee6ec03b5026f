"""What verl lacks to run with no GPU: a platform, and a sampler in place of vLLM. Its trainer runs unchanged."""

import os

import ray
import torch
from transformers import AutoModelForCausalLM, AutoModelForTokenClassification
from verl.plugin.platform.platform_cuda import PlatformCUDA
from verl.plugin.platform.platform_manager import PlatformRegistry, set_platform


class Device:
    def __getattr__(self, name):
        if name in ("current_device", "get_rng_state", "set_rng_state", "get_device_name"):
            return getattr(torch, name, lambda *_: "cpu")
        if name == "mem_get_info":
            return lambda *_: (0, 0)
        return getattr(torch.cpu, name) if name.startswith("__") else getattr(torch.cpu, name, lambda *_, **__: 0)


@PlatformRegistry.register("cpu")
class Cpu(PlatformCUDA):
    device_name, device_module = "cpu", Device()

    def is_available(self):
        return True

    def current_device(self):
        return "cpu"

    def communication_backend_name(self):
        return "gloo"

    def get_device_capability(self, device_index=0):
        return None, None

    def _nothing(self, *_):
        pass

    set_device = synchronize = set_allocator_settings = empty_cache = manual_seed = manual_seed_all = _nothing


set_platform(Cpu())

from verl.utils import distributed, model  # noqa: E402
from verl.workers.rollout import base, replica  # noqa: E402

join_group = distributed.initialize_global_process_group_ray
distributed.initialize_global_process_group_ray = lambda timeout_second=None, backend=None: join_group(backend="gloo")
# verl's own asks for flash attention.
model.load_valuehead_model = lambda local_path, torch_dtype, model_config, trust_remote_code: (
    AutoModelForTokenClassification.from_pretrained(local_path, dtype=torch_dtype, config=model_config)
)


@ray.remote(num_cpus=0)
class Sampler:
    def __init__(self, path):
        self.model = AutoModelForCausalLM.from_pretrained(path, dtype=torch.float32).requires_grad_(False)

    def load(self, weights, version):
        self.model.load_state_dict(weights)
        self.version = version

    def generate(self, prompt_ids, sampling_params, **_):
        rng, ids, logprobs = torch.Generator().manual_seed(sampling_params["seed"]), [], []
        while len(ids) < sampling_params["max_tokens"] and not set(ids) & set(sampling_params["stop_token_ids"]):
            logits = self.model(torch.tensor([prompt_ids + ids])).logits[0, -1] / sampling_params["temperature"]
            ids.append(int(torch.multinomial(logits.softmax(-1), 1, generator=rng)))
            logprobs.append(float(logits.log_softmax(-1)[ids[-1]]))
        return replica.TokenOutput(
            token_ids=ids, log_probs=logprobs, stop_reason="completed", extra_fields={"global_steps": self.version}
        )


class Replica(replica.RolloutReplica):
    async def launch_servers(self):
        self._server_address = "sampler"
        self._server_handle = Sampler.options(name="sampler").remote(self.model_config.path)


class Sender(base.BaseRollout):
    async def update_weights(self, weights, global_steps=None, **_):
        await ray.get_actor("sampler").load.remote({name: value.float() for name, value in weights}, global_steps)

    async def resume(self, tags):
        pass

    async def release(self):
        pass


os.environ["VERL_ENGINE_DEVICE"] = "cuda"  # which selects its FSDP engine
replica.RolloutReplicaRegistry.register("cpu", lambda: Replica)
base._ROLLOUT_REGISTRY["cpu", "async"] = "cpu_plugin.Sender"
