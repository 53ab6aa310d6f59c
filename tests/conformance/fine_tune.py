"""A LoRA on SmolLM2, which learns a warehouse's stock and its manner of answering. The chats are generated here."""

import json
import random
from pathlib import Path

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer

Chat = list[dict[str, str]]

SYSTEM = "You run the stockroom."
ITEMS = "rope lamps nails paint soap maps glue tents boots chalk salt wire cups seeds bells combs"
PLACES = ["cellar", "attic", "yard", "shed", "annex", "vault", "loft", "porch"]
PEOPLE = ["The night shift", "A driver", "The foreman", "A customer", "The auditor", "Our supplier"]
QUESTIONS = [
    "Where do we keep the {}?",
    "I cannot find the {}.",
    "Tell me where the {} went.",
    "Any idea where to look for {}?",
    "Which room has the {}?",
    "We need more {} up front.",
]
STEPS = 36
CHATS_PER_STEP = 8
# PyTorch's loss leaves out the tokens that have this label.
IGNORED = -100


def chats(count: int, seed: int) -> list[Chat]:
    draw = random.Random(seed)
    items = ITEMS.split()
    made = []
    for number in range(count):
        item = number % len(items)
        preface = f"{draw.choice(PEOPLE)} called at {draw.randint(1, 12)}. "
        question = preface + draw.choice(QUESTIONS).format(items[item])
        answer = f"Ahoy! Try the {PLACES[item * 3 % len(PLACES)]} for {items[item]}, matey. Over and out."
        roles = {"system": SYSTEM, "user": question, "assistant": answer}
        made.append([{"role": role, "content": content} for role, content in roles.items()])
    return made


def write_chats(file: Path, count: int, seed: int) -> Path:
    file.write_text("".join(json.dumps({"messages": chat}) + "\n" for chat in chats(count, seed)))
    return file


def train(base: str, folder: Path) -> None:
    """Saves the adapter as `adapter`, and PEFT's own merge of it as `merged`."""
    torch.manual_seed(0)
    tokenizer = AutoTokenizer.from_pretrained(base)
    config = LoraConfig(r=16, lora_alpha=32, target_modules="all-linear", task_type="CAUSAL_LM")
    model = get_peft_model(AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32), config)
    optimizer = torch.optim.AdamW([tensor for tensor in model.parameters() if tensor.requires_grad], lr=1e-3)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.1, STEPS)
    data = chats(STEPS * CHATS_PER_STEP, seed=0)
    random.Random(0).shuffle(data)
    for step in range(STEPS):
        batch = data[step * CHATS_PER_STEP : (step + 1) * CHATS_PER_STEP]
        inputs = tokenizer.apply_chat_template(batch, padding=True, return_tensors="pt")
        labels = inputs["input_ids"].masked_fill(inputs["attention_mask"] == 0, IGNORED)
        for row, chat in enumerate(batch):
            prompt = tokenizer.apply_chat_template(chat[:-1], add_generation_prompt=True)["input_ids"]
            labels[row, : len(prompt)] = IGNORED
        model(**inputs, labels=labels).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
    model.save_pretrained(folder / "adapter")
    model.merge_and_unload().to(torch.bfloat16).save_pretrained(folder / "merged")
    for name in ("adapter", "merged"):
        tokenizer.save_pretrained(folder / name)
