"""Training with neither DeepSpeed nor the trainer: one process, all lanes at once, plain autograd."""

import re
from pathlib import Path
from unittest import mock

import torch
import torch.nn.functional as F
from safetensors.torch import load_file

from longcarry.data.loader.batches import pack
from longcarry.data.loader.lanes import Lane
from longcarry.data.loader.mixture import Mixture
from longcarry.data.shards.corpus import Corpus
from longcarry.launch.optim.schedule import learning_rates, schedules_of
from longcarry.model.decoder import Decoder
from longcarry.model.state import State
from longcarry.model.weights import initialise

UNDECAYED = ("norm", "bias", ".b_", "lambda", ".s_lin", ".s_depth")


def summed_loss(model, micro, state):
    tokens, starts, targets = map(torch.from_numpy, micro)
    output = model(tokens, starts, state)
    return F.cross_entropy(output.logits.flatten(0, 1), targets.flatten(), reduction="sum"), output.state


def optimizers(config, model):
    """One for each weight."""
    settings = config.optimizer
    made = {}
    for name, weight in model.named_parameters():
        decay = 0 if any(part in name for part in UNDECAYED) else settings.weight_decay
        made[name] = torch.optim.AdamW([weight], betas=settings.betas, eps=settings.eps, weight_decay=decay)
        if settings.name == "muon" and decay and not re.search("embed|lm_head|alpha|gamma", name):
            made[name] = torch.optim.Muon([weight], weight_decay=decay, adjust_lr_fn="match_rms_adamw")
    return made


def newton_schulz(matrix, *_):
    """The usual iteration, in the matrix's own precision. torch's is always in bf16."""
    if matrix.shape[0] > matrix.shape[1]:
        return newton_schulz(matrix.T).T
    x = matrix / matrix.norm().clamp(min=1e-7)
    for _ in range(5):
        gram = x @ x.T
        polynomial = torch.addmm(gram, gram, gram, beta=-4.7750, alpha=2.0315)
        x = torch.addmm(x, polynomial, x, beta=3.4445)
    return x


@mock.patch("torch.optim._muon._zeropower_via_newtonschulz", newton_schulz)
def train_plainly(config):
    """Each step's loss and gradient norm in turn, and the last weights and moments."""
    data = config.data
    model = initialise(Decoder(config.model), config.seed)
    corpus = Mixture.of(Corpus(Path(data.train["main"].path), data.lanes))
    lanes = [Lane(corpus, lane, data.lanes, config.seed) for lane in range(data.lanes)]
    state = State.zeros(config.model, data.lanes)
    curve = []
    by_name = optimizers(config, model)
    for step in range(1, config.train.steps + 1):
        rates = learning_rates(schedules_of(config), step)
        loss = 0
        length = data.chunk * data.chunks_at(step)
        for name, weight in model.named_parameters():
            is_new = "injectors" in name or "moda" in name
            weight.requires_grad_(is_new or step > config.train.frozen_steps)
            by_name[name].param_groups[0]["lr"] = rates["memory" if is_new else "backbone"]
        cuts = 1 if config.train.carry == "exact" else data.chunks_at(step)
        for _ in range(cuts):
            micro = pack(lanes, data.lanes, length // cuts)
            micro.starts[:, 0] |= config.train.carry == "none"
            part, state = summed_loss(model, micro, state.map(torch.Tensor.detach))
            loss += part / (data.lanes * length)
        model.zero_grad()
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), config.optimizer.clip or torch.inf)
        curve += [loss.item(), norm.item()]
        for optimizer in by_name.values():
            optimizer.step()
    tensors = {}
    for name, weight in model.named_parameters():
        tensors[name, "weight"] = weight.detach()
        for slot, moment in by_name[name].state[weight].items():
            if slot != "step":
                tensors[name, slot.replace("momentum_buffer", "exp_avg")] = moment
    return curve, tensors


def saved_tensors(run_dir, step):
    """A checkpoint's weights and moments, read with safetensors alone."""
    folder = run_dir / f"checkpoints/step-{step:08d}"
    files = [*folder.glob("weights/*"), *folder.glob("optimizer/*")]
    return {(file.stem, slot): tensor for file in files for slot, tensor in load_file(file).items()}
