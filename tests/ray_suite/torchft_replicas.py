"""Prints the weights after each round of torchft's DiLoCo on two replicas, whose changes are its argument, as JSON."""

import json
import sys
from concurrent.futures import ThreadPoolExecutor

import torch
from torch.distributed import TCPStore
from torchft import Manager, ProcessGroupGloo
from torchft._torchft import LighthouseServer
from torchft.local_sgd import DiLoCo

HOST = "127.0.0.1"


def run_replica(index, changes):
    model = torch.nn.Linear(len(changes[0]), 1, bias=False)
    torch.nn.init.ones_(model.weight)
    inner = torch.optim.SGD(model.parameters(), lr=1)
    outer = torch.optim.SGD(model.parameters(), lr=0.7, momentum=0.9, nesterov=True)
    store = TCPStore(HOST, 0, is_master=True, wait_for_workers=False)
    place = {"rank": 0, "world_size": 1, "store_addr": HOST, "store_port": store.port, "hostname": HOST}
    manager = Manager(
        ProcessGroupGloo(),
        model.load_state_dict,
        model.state_dict,
        min_replica_size=2,
        use_async_quorum=False,
        init_sync=False,
        lighthouse_addr=f"http://{HOST}:{lighthouse.address().rpartition(':')[2]}",
        replica_id=str(index),
        **place,
    )
    weights = []
    with DiLoCo(manager, [model], inner, outer, sync_every=1, pin_memory=False):
        for change in changes:
            model.weight.grad = -torch.tensor([change])
            inner.step()
            weights.append(model.weight[0].tolist())
    return weights, manager


if __name__ == "__main__":
    lighthouse = LighthouseServer(bind=f"{HOST}:0", min_replicas=2)
    with ThreadPoolExecutor(2) as threads:
        replicas = list(threads.map(run_replica, (0, 1), json.loads(sys.argv[1])))
    print(json.dumps([weights for weights, _ in replicas]), flush=True)
    for _, manager in replicas:
        manager.shutdown(wait=False)
    lighthouse.shutdown()
