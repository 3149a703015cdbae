"""The classes of docs/your-own-ideas.md, as a reader saves them."""

import re
from pathlib import Path

from tests.processes import REPOSITORY

PAGE = (REPOSITORY / "docs" / "your-own-ideas.md").read_text()
Z_LOSS = "--model.objective=zloss.ZLoss"
RELU2 = "--model.config.feed_forward=relu2.ReluSquared"
EXPERTS = "--model.config.feed_forward=experts.Experts"


def save_ideas():
    for name, text in re.findall(r"as `([\w.]+)`:\n\n```\w+\n(.*?)```", PAGE, re.DOTALL):
        Path(name).write_text(text)
