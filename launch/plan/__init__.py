"""What a run will take, calculated from its config: memory, traffic, time and disk. docs/scaling.md has the method."""
