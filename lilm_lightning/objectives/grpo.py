"""Group relative policy optimisation (Shao et al., 2024), with one update for each sample."""

import copy
import math
from statistics import fmean, stdev

from torch import Tensor

from lilm_lightning.config.metrics import load_scorer
from lilm_lightning.data import Batch
from lilm_lightning.data.tokens.chat_format import format_of
from lilm_lightning.errors import UserError
from lilm_lightning.model import LilmModel
from lilm_lightning.objectives import rollouts
from lilm_lightning.objectives.frozen import Frozen
from lilm_lightning.objectives.objective import Objective
from lilm_lightning.objectives.rewards import Record, call_scorer
from lilm_lightning.objectives.rollouts import Rollout
from lilm_lightning.objectives.shared_prompts import answer_log_probs

_MOST_FAILED_STEPS, _MOST_IDLE_STEPS = 10, 3


class GRPO(Objective):
    """Samples a group of answers to each prompt, and makes the better rewarded ones likelier.

    A step has data.batch_size prompts. The loss is a mean over all sampled tokens, as in DAPO.

    Args:
        reward: exact_match, json_match, or the path of `def reward(answer, record) -> float`.
        group_size: The answers to each prompt.
        max_new_tokens: The longest answer. With its prompt, it must also fit data.seq_len.
        temperature: Of the samples.
        beta: The weight of a KL penalty toward the model as the stage begins.
    """

    reads = "prompts"
    ranked_by = "val/reward"
    function_arguments = ("reward",)
    is_cross_entropy = uses_dropout = False

    def __init__(
        self,
        reward: str,
        group_size: int = 8,
        max_new_tokens: int = 256,
        temperature: float = 1.0,
        beta: float = 0.0,
    ) -> None:
        if group_size < 2:
            raise ValueError(f"group_size is {group_size}, but it takes 2 answers to compare.")
        if not (0 < temperature < math.inf and max_new_tokens > 0 and 0 <= beta < math.inf):
            raise ValueError("temperature and max_new_tokens must be above 0, and beta at least 0.")
        self.reward, self.group_size = load_scorer(reward), group_size
        self.max_new_tokens, self.temperature, self.beta = max_new_tokens, temperature, beta
        self.reference = Frozen() if beta else None
        self._sampled_tokens = self._failed_steps = self._idle_steps = 0

    def prepare(self, model: LilmModel, batch: Batch) -> Batch:
        self._watch_rewards()
        context, size = self.context, self.group_size
        sampling = size, self.max_new_tokens, self.temperature
        answers = rollouts.sample(context, context.plain_model(), batch["prompts"], *sampling)
        rewards = self._rewards(answers)
        given = (rewards[n : n + size] for n in range(0, len(answers), size))
        groups = [_without_failures(group, group) for group in given]
        context.log("reward", [reward for group in groups for reward in group])
        context.log("equal_groups", [min(group) == max(group) for group in groups])
        advantages = [advantage for group in groups for advantage in _advantages(group)]
        self._sampled_tokens = sum(len(answer.tokens) for answer in answers)
        # An answer without an advantage has no gradient, and so needs no pass.
        kept = [n for n, advantage in enumerate(advantages) if advantage or self.beta]
        return rollouts.pack(context, [answers[n] for n in kept], [advantages[n] for n in kept])

    def count(self, batch: Batch) -> float:
        return self._sampled_tokens

    def loss(self, model: LilmModel, batch: Batch) -> dict[str, Tensor]:
        log_probs = answer_log_probs(model, batch, self.temperature)
        terms = {"loss": -(batch["weights"] * log_probs).sum()}
        if self.reference:
            gap = answer_log_probs(self.reference.model, batch, self.temperature) - log_probs
            terms["kl"] = self.beta * (gap.exp() - gap - 1).sum()
        return terms

    def validate(self, model: LilmModel, batch: Batch) -> None:
        greedy = 1, self.max_new_tokens, 0.0
        rewards = self._rewards(rollouts.sample(self.context, model, batch["prompts"], *greedy))
        every = self.context.gather(rewards)
        if any(reward is not None for reward in every):  # Or 0 might pass for the best.
            self.context.log("reward", _without_failures(rewards, every))

    def _rewards(self, answers: list[Rollout]) -> list[float | None]:
        """Call the reward. It is None where that fails."""
        context, rewards = self.context, list[float | None]()
        parse = format_of(context.tokenizer).parse
        sign = 1 if getattr(self.reward, "higher_is_better", True) else -1
        for answer in answers:
            record = Record(copy.deepcopy(answer.prompt.columns), answer.prompt.expected, parse)
            result = call_scorer(self.reward, answer.text(context), record)
            if isinstance(result, str):
                context.warn_once(
                    "failure",
                    f"the reward failed on {answer.prompt.place}: {result}. Such an answer gets "
                    "the lowest reward of its group, or 0. failed_rewards has their share.",
                )
            rewards.append(None if isinstance(result, str) else sign * result)
        context.log("failed_rewards", [reward is None for reward in rewards])
        return rewards

    def _watch_rewards(self) -> None:
        has_failed = self.context.means.get("failed_rewards", 0) == 1
        self._failed_steps = self._failed_steps + 1 if has_failed else 0
        is_idle = self.context.means.get("equal_groups", 0) == 1
        self._idle_steps = self._idle_steps + 1 if is_idle else 0
        if self._idle_steps == _MOST_IDLE_STEPS:
            self.context.warn_once(
                "idle",
                f"for {_MOST_IDLE_STEPS} steps, all answers to a prompt have had the same reward, "
                "so nothing is learned. The reward may be wrong, or the task too hard or solved.",
            )
        if self._failed_steps == _MOST_FAILED_STEPS:
            raise UserError(
                f"The reward has failed on every answer for {_MOST_FAILED_STEPS} steps, so there "
                "is nothing to learn from.\nThe warning above has its first error."
            )


def _without_failures(rewards: list[float | None], peers: list[float | None]) -> list[float]:
    worst = min([0.0, *(reward for reward in peers if reward is not None)])
    return [worst if reward is None else reward for reward in rewards]


def _advantages(rewards: list[float]) -> list[float]:
    if min(rewards) == max(rewards):
        return [0.0] * len(rewards)
    mean, spread = fmean(rewards), stdev(rewards) + 1e-4
    return [(reward - mean) / spread for reward in rewards]
