"""Training with neither DeepSpeed nor the trainer: one process, all lanes at once, plain autograd."""

from pathlib import Path

import torch
import torch.nn.functional as F
from safetensors.torch import load_file

from longcarry.data.batches import pack
from longcarry.data.corpus import Corpus
from longcarry.data.lanes import Lane
from longcarry.data.mixture import Mixture
from longcarry.launch.trainer.schedule import learning_rate
from longcarry.model.decoder import Decoder
from longcarry.model.state import State
from longcarry.model.weights import initialise

UNDECAYED = ("norm", "bias", ".b_", "lambda", ".s_lin", ".s_depth")


def summed_loss(model, micro, state):
    tokens, starts, targets = map(torch.from_numpy, micro)
    output = model(tokens, starts, state)
    return F.cross_entropy(output.logits.flatten(0, 1), targets.flatten(), reduction="sum"), output.state


def train_plainly(config):
    """Each step's loss and gradient norm in turn, and the last weights and moments."""
    data, adamw, model = config.data, config.optimizer, initialise(Decoder(config.model), config.seed)
    groups = [
        {"params": [weight], "weight_decay": 0 if any(part in name for part in UNDECAYED) else adamw.weight_decay}
        for name, weight in model.named_parameters()
    ]
    optimizer = torch.optim.AdamW(groups, betas=adamw.betas, eps=adamw.eps)
    corpus = Mixture.of(Corpus(Path(data.train["main"].path), data.lanes))
    lanes = [Lane(corpus, lane, data.lanes, config.seed) for lane in range(data.lanes)]
    state, curve = State.zeros(config.model, data.lanes), []
    for step in range(1, config.train.steps + 1):
        loss = 0
        cuts = 1 if config.train.carry == "exact" else data.chunks_per_step
        for _ in range(cuts):
            micro = pack(lanes, data.lanes, data.chunk * data.chunks_per_step // cuts)
            micro.starts[:, 0] |= config.train.carry == "none"
            part, state = summed_loss(model, micro, state.map(torch.Tensor.detach))
            loss += part / data.tokens_per_step
        optimizer.zero_grad()
        loss.backward()
        curve += [loss.item(), torch.nn.utils.clip_grad_norm_(model.parameters(), adamw.clip or torch.inf).item()]
        for group in optimizer.param_groups:
            group["lr"] = learning_rate(adamw, step, config.train.steps)
        optimizer.step()
    tensors = {}
    for name, weight in model.named_parameters():
        tensors[name, "weight"] = weight.detach()
        tensors |= {(name, slot): optimizer.state[weight][slot] for slot in ("exp_avg", "exp_avg_sq")}
    return curve, tensors


def saved_tensors(run_dir, step):
    """A checkpoint's weights and moments, read with safetensors alone."""
    folder = run_dir / f"checkpoints/step-{step:08d}"
    files = [*folder.glob("weights/*"), *folder.glob("optimizer/*")]
    return {(file.stem, slot): tensor for file in files for slot, tensor in load_file(file).items()}
