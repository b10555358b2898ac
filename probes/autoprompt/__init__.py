"""AutoPrompt (Shin et al. 2020): a gradient-guided search for a prompt's trigger tokens."""

from .api import apply_prompt, probe_autoprompt, probe_autoprompt_each, save_prompt
from .config import AutoPromptConfig
from .prompts import FoundPrompt, load_prompt

__all__ = [
    "AutoPromptConfig",
    "FoundPrompt",
    "apply_prompt",
    "load_prompt",
    "probe_autoprompt",
    "probe_autoprompt_each",
    "save_prompt",
]
