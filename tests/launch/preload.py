"""Imported once by the server that forks the tests' ranks, so that no rank pays seconds for these imports."""

import os

os.environ.update(DS_ACCELERATOR="cpu", CUDA_VISIBLE_DEVICES="", TRITON_INTERPRET="1", OMP_NUM_THREADS="1")

import deepspeed.ops
import deepspeed.runtime.zero.muon.muon_optimizer

import longcarry.launch.engine.process_group
import longcarry.launch.trainer.job  # noqa: F401

deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # as `join` does; the first look probes the processor
