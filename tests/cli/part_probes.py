"""Users' own versions of Lightning's parts."""

from lightning.pytorch.callbacks import BaseFinetuning, StochasticWeightAveraging


class OwnAveraging(StochasticWeightAveraging):
    def __init__(self):
        super().__init__(swa_lrs=0.01)


class OwnFinetuning(BaseFinetuning):
    def freeze_before_training(self, pl_module):
        self.freeze(pl_module.model.embed_tokens)

    def finetune_function(self, pl_module, epoch, optimizer):
        pass


def say_the_step(trainer, module):
    print(f"ended at {trainer.global_step}")
