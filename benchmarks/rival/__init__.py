"""The same model as a capable user would assemble it, from transformers, fla-core, Liger and torch.compile."""
