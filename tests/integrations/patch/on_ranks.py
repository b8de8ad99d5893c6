"""Trains a patched model on two gloo ranks in several ways, each against the unpatched model on both batches."""

import copy
import datetime
import itertools
import tempfile

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import triton_ops
from tests.integrations.patch.support import assert_alike, random_tokens, tiny_glm


def loss_of(model, tokens, reads):
    outputs = model(tokens, labels=tokens, use_cache=False)
    return outputs.logits.square().mean() if reads else outputs.loss


def by_ddp(model):
    triton_ops.patch(model)
    return DistributedDataParallel(model, find_unused_parameters=True)  # the indexers get no gradient


def by_fsdp2(patches_first, shards_head):
    def prepared(model):
        if patches_first:
            triton_ops.patch(model)
        for module in (*model.model.layers, *[model.lm_head] * shards_head, model):
            fully_shard(module, mesh=init_device_mesh("cpu", (2,)))
        if not patches_first:
            replaced = triton_ops.patch(model).replaced
            assert [bool(each) for each in replaced.values()] == [True, True, True, not shards_head]
        return model

    return prepared


def main(rank, folder):
    torch.set_num_threads(1)
    torch.manual_seed(0)
    dist.init_process_group("gloo", f"file://{folder}/store", datetime.timedelta(seconds=200), 2, rank)
    original, batches = tiny_glm(), random_tokens(2, 1, 12)
    ways = [by_ddp, *itertools.starmap(by_fsdp2, itertools.product((True, False), repeat=2))]
    for prepare, reads in itertools.product(ways, (False, True)):
        theirs, ours = copy.deepcopy(original), copy.deepcopy(original)
        losses, wrapped = [loss_of(theirs, each, reads) for each in batches], prepare(ours)
        (sum(losses) / 2).backward()
        for _ in range(2):  # a missed hook shows in the next step
            ours.zero_grad()
            (loss := loss_of(wrapped, batches[rank], reads)).backward()
        gradients = [
            {name: x.grad for name, x in each.named_parameters() if x.grad is not None} for each in (ours, theirs)
        ]
        whole = {name: x.full_tensor() if hasattr(x, "placements") else x for name, x in gradients[0].items()}
        assert_alike((loss, whole), (losses[rank], gradients[1]))
        print("agrees", flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.start_processes(main, (folder,), 2, start_method="fork")
