"""torch.compile, applied from outside the model."""

import torch

from lilm_lightning.model import LilmModel

# All kinds of layer share one function, and each has a graph for training, one for a smaller
# micro-batch, and one for validation.
_GRAPHS_IN_A_STAGE = 16


def compile_blocks(model: LilmModel, stages: int) -> None:
    for module in (*model.blocks, model.final_norm):
        # In place, so that the keys of the state_dict stay as they are.
        module.compile(dynamic=False)
    settings = torch._dynamo.config
    # It would cut each layer at DDP's buckets, but gradients already arrive layer by layer.
    settings.optimize_ddp = False
    # Past these limits, torch would go on without compiling, at a fraction of the speed.
    settings.recompile_limit += _GRAPHS_IN_A_STAGE * stages
    settings.accumulated_recompile_limit += _GRAPHS_IN_A_STAGE * stages
