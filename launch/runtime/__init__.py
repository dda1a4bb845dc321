"""This process: its environment, its device, its signals, and how it talks to the other ranks."""
