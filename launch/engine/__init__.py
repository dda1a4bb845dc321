"""The only package that imports DeepSpeed. Its `settings` do not, so that `longcarry check` can do without."""
