"""Distillation: the student learns the teacher's probabilities for each next token."""

import math
from functools import partial
from itertools import zip_longest

import torch
from torch import Tensor

from lilm_lightning.data import IGNORE_INDEX, Batch, Tokenizer
from lilm_lightning.errors import UserError
from lilm_lightning.model import LilmModel
from lilm_lightning.model.layers import project
from lilm_lightning.objectives import rollouts
from lilm_lightning.objectives.chunked_loss import add_at, compiled
from lilm_lightning.objectives.frozen import Frozen
from lilm_lightning.objectives.objective import Objective, chunked, scored_states


class Distill(Objective):
    """Minimises KL(teacher || student), averaged over the scored tokens.

    Args:
        teacher: Anything that --ckpt_path takes. It must have the student's tokenizer.
        temperature: Softens both models' probabilities. The loss is scaled by its square.
        on_policy: Have the student write the answers, and the teacher correct each token.
        max_new_tokens: With on_policy, the longest answer.
    """

    is_cross_entropy = False

    def __init__(
        self,
        teacher: str,
        temperature: float = 1.0,
        on_policy: bool = False,
        max_new_tokens: int = 256,
    ) -> None:
        if not 0 < temperature < math.inf or max_new_tokens < 1:
            raise ValueError("temperature and max_new_tokens must be above 0.")
        self.teacher, self.temperature = Frozen(teacher), temperature
        self.reads = "prompts" if on_policy else "tokens"
        self.max_new_tokens = max_new_tokens
        #: The ids below this mean the same to both.
        self.shared = 0
        #: The student's chat tokens that the teacher has not learned.
        self.own_ids = torch.tensor([], dtype=torch.long, device="cpu")
        #: What the teacher reads for those: a line break, as an end of text would hide the prompt.
        self.stand_in = 0

    def check(self, tokenizer: Tokenizer, seq_len: int) -> None:
        teacher = self.teacher.checkpoint
        self.shared = _shared_ids(teacher.tokenizer, tokenizer)
        if not self.shared:
            raise UserError(
                f"The teacher {teacher} has another tokenizer than the student: "
                f"{teacher.tokenizer_setting}, with {teacher.tokenizer.vocab_size:,} tokens.\n"
                "Give the student that one, or name another teacher."
            )
        # It would read the turns as nonsense, and the loss would not show that.
        if teacher.tokenizer.chat and tokenizer.chat and self.shared < tokenizer.vocab_size:
            raise UserError(
                f"The teacher {teacher} has learned another chat template than the student's, and "
                f"lacks its {tokenizer.spelling(self.shared)}.\n"
                "Set data.chat_template to the teacher's."
            )
        own = set(range(self.shared, tokenizer.vocab_size))
        if tokenizer.chat and not teacher.tokenizer.chat:  # A base model may have them untrained.
            marks = map(tokenizer.token_id, tokenizer.chat.control_tokens)
            own.update(mark for mark in marks if mark not in (None, tokenizer.eot_id))
        self.own_ids = torch.tensor(sorted(own), dtype=torch.long, device="cpu")
        self.stand_in = [teacher.tokenizer.eot_id, *teacher.tokenizer.encode("\n")][-1]
        if seq_len > (limit := teacher.config["max_seq_len"]):
            raise UserError(
                f"The teacher {teacher} reads at most {limit:,} tokens, and data.seq_len is "
                f"{seq_len:,}.\nLower that, or name another teacher."
            )

    def prepare(self, model: LilmModel, batch: Batch) -> Batch:
        if self.reads == "tokens":
            return batch
        student, prompts = self.context.plain_model(), batch["prompts"]
        answers = rollouts.sample(self.context, student, prompts, 1, self.max_new_tokens, 1.0)
        return rollouts.pack(self.context, answers, [1.0] * len(answers))

    def loss(self, model: LilmModel, batch: Batch) -> dict[str, Tensor]:
        inputs, for_teacher = batch["inputs"], batch.copy()
        for_teacher["inputs"] = inputs.masked_fill(torch.isin(inputs, self.own_ids), self.stand_in)
        states, head = scored_states(self.teacher.model, for_teacher)
        divergence = compiled(_divergence) if model.is_compiled else _divergence
        divergence = partial(divergence, temperature=self.temperature)

        def score(logits: Tensor, targets: Tensor, rows: slice) -> tuple[Tensor, Tensor]:
            teacher_logits = project(states[rows], head[: self.shared])
            return divergence(logits, teacher_logits, targets, torch.isin(targets, self.own_ids))

        return {"loss": chunked(model, batch, score)}


def _shared_ids(teacher: Tokenizer, student: Tokenizer) -> int:
    """Count the first ids that have the same text for both. It is 0 unless the rest have none."""
    ours, theirs = student.token_texts(), teacher.token_texts()
    if any(a != b for a, b in zip_longest(ours, theirs, fillvalue=b"")):
        return 0
    size = min(len(ours), len(theirs))
    # Each may have gained the control tokens of another chat template.
    plain = min(len(ours) - len(student.added), len(theirs) - len(teacher.added))
    differing = (n for n in range(plain, size) if student.spelling(n) != teacher.spelling(n))
    return next(differing, size)


def _divergence(
    logits: Tensor, teacher_logits: Tensor, targets: Tensor, is_own: Tensor, temperature: float
) -> tuple[Tensor, Tensor]:
    """Each token's KL divergence, and its gradient: the student's softmax less the teacher's."""
    shared = min(teacher_logits.size(1), logits.size(1))
    log_student = (logits.float() / temperature).log_softmax(1)
    log_teacher = (teacher_logits[:, :shared].float() / temperature).log_softmax(1)
    is_scored, is_own = (targets != IGNORE_INDEX)[:, None], is_own[:, None]
    teacher = log_teacher.exp() * (is_scored & ~is_own)
    losses = (teacher * (log_teacher - log_student[:, :shared])).sum(1, keepdim=True)
    # A chat token that the teacher has not learned is taught as itself, or no answer would end.
    column = targets.clamp(min=0)[:, None]
    losses -= log_student.gather(1, column).where(is_own, 0)
    gradient = log_student.exp_().mul_(is_scored)
    gradient[:, :shared] -= teacher
    gradient = add_at(gradient, column, -is_own.float())
    return losses * temperature**2, gradient.mul_(temperature).to(logits.dtype)
