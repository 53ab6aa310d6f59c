"""The tiny models with a head that gives scores, or with none."""

from pathlib import Path

import tiny
import torch
import transformers
from safetensors.torch import save_file

# transformers has no class for the last two, whose code comes with Qwen's checkpoints.
ENDINGS = ["ForSequenceClassification", "ForTokenClassification", "Model", "ForRewardModel", "ForProcessRewardModel"]


def save(family: str, ending: str, folder: Path, labels: int = 3) -> torch.nn.Module:
    """Gives what turns the body's final hidden states into the model's outputs."""
    causal = tiny.build(family, {"num_labels": {"ForRewardModel": 1, "ForProcessRewardModel": 2}.get(ending, labels)})
    name = type(causal).__name__.replace("ForCausalLM", ending)
    if ending == "Model":
        causal.model.save_pretrained(folder)
        return torch.nn.Identity()
    if "Reward" in ending:
        hidden = causal.config.hidden_size
        layers = [torch.nn.Linear(hidden, hidden), torch.nn.ReLU(), torch.nn.Linear(hidden, causal.config.num_labels)]
        head = torch.nn.Sequential(*layers).bfloat16()
        causal.config.architectures = [name]
        causal.config.save_pretrained(folder)
        tensors = causal.model.state_dict(prefix="model.") | head.state_dict(prefix="score.")
        save_file(tensors, folder / "model.safetensors", {"format": "pt"})
        return head.float()
    model = getattr(transformers, name)(causal.config).bfloat16()
    model.model = causal.model
    torch.nn.init.normal_(model.score.weight, std=0.1)
    model.save_pretrained(folder)
    score: torch.nn.Module = model.score.float()
    return score
