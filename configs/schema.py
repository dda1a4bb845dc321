"""Every key of a run's configuration. docs/configuration.md says what each one does."""

import re
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import (
    AfterValidator,
    Field,
    NonNegativeFloat,
    PositiveFloat,
    ValidationError,
    ValidationInfo,
    ValidatorFunctionWrapHandler,
    field_validator,
    model_validator,
)

from longcarry.configs.data import DataConfig, is_url, without_credentials
from longcarry.configs.own_memory import MemoryName, OwnMemoryConfig, module_of, run_code
from longcarry.configs.section import Beta, Name, NonNegativeInt, PositiveInt, Section, Share


def _on_a_file_system(path: str) -> str:
    if is_url(path):
        raise ValueError("a run lies in a folder that every node shares, not at a URL; checkpoint.url copies it there")
    return path


def folder_or_url(place: str) -> str:
    """Check the address of a run or a checkpoint. A URL loses its last slash, so that names can be joined to it."""
    if not is_url(place):
        return place
    url = without_credentials(place).rstrip("/")
    if not re.fullmatch(r"(file:///|(?!file:)\w+://)[^/*\[][^*\[]*", url) or "::" in url:
        raise ValueError("a URL names one folder, without * or [, as in s3://bucket/run or file:///mnt/run")
    return url


def _a_url(place: str) -> str:
    if not is_url(place):
        raise ValueError("give a URL, such as s3://bucket/run, or file:///mnt/run for a folder")
    return place


Folder = Annotated[Name, AfterValidator(_on_a_file_system)]
FolderOrUrl = Annotated[Name, AfterValidator(folder_or_url)]
Url = Annotated[FolderOrUrl, AfterValidator(_a_url)]


class DSRNConfig(Section):
    stride: PositiveInt = 4
    state_dim: PositiveInt = 512
    gate_bias_init: float = 1.0
    half_life: tuple[PositiveFloat, PositiveFloat] | None = None

    @model_validator(mode="after")
    def _one_initialisation(self) -> Self:
        if self.half_life and self.half_life[0] > self.half_life[1]:
            raise ValueError("half_life is [shortest, longest]; swap its two values")
        if self.half_life and self.gate_bias_init != 1.0:
            raise ValueError("half_life replaces gate_bias_init; set model.dsrn.half_life=null to use gate_bias_init")
        return self


class MoDAConfig(Section):
    linear: bool = True
    depth: bool = True
    depth_kv_heads: PositiveInt = 2
    softcap: PositiveFloat | None = None


class ModelConfig(Section):
    init_from: Name | None = None
    vocab_size: PositiveInt
    hidden_size: PositiveInt
    intermediate_size: PositiveInt
    num_hidden_layers: PositiveInt
    num_attention_heads: PositiveInt
    num_key_value_heads: PositiveInt
    rope_theta: PositiveFloat = 10_000.0
    rms_norm_eps: PositiveFloat = 1e-6
    attention_bias: bool = True
    tie_word_embeddings: bool = True
    eos_token_id: NonNegativeInt | None = None
    window: PositiveInt = 2048
    sinks: NonNegativeInt = 0
    dsrn: DSRNConfig | None = None
    moda: MoDAConfig | None = None
    memories: dict[MemoryName, OwnMemoryConfig] = Field(default_factory=dict)

    def __hash__(self) -> int:
        return hash(self.model_dump_json())  # pydantic's own hash fails on a dictionary

    @property
    def head_dim(self) -> int:
        return self.hidden_size // self.num_attention_heads

    @property
    def softcap(self) -> float | None:
        return self.moda.softcap if self.moda else None

    @property
    def has_linear_path(self) -> bool:
        return self.moda is not None and self.moda.linear

    @property
    def has_depth_path(self) -> bool:
        return self.moda is not None and self.moda.depth and self.num_hidden_layers > 1

    @property
    def has_memory(self) -> bool:
        """Whether it has any weights beside Qwen2's."""
        return bool(self.dsrn or self.memories or self.has_linear_path or self.has_depth_path)

    def with_stride(self, stride: int) -> Self:
        """With every injector after each `stride`-th layer, for a copy of the model that has few layers."""
        update = {"stride": stride}
        dsrn = self.dsrn and self.dsrn.model_copy(update=update)
        memories = {name: entry.model_copy(update=update) for name, entry in self.memories.items()}
        return self.model_copy(update={"dsrn": dsrn, "memories": memories})

    def run_stored_code(self) -> None:
        """Run the code of the users' memories that it holds. Call this only when the user has asked for that."""
        for entry in self.memories.values():
            run_code(entry)

    def require_code_has_run(self) -> None:
        """Refuse now, and not only when the model is built, if it holds code that the user has not asked to run."""
        for name, entry in self.memories.items():
            module_of(name, entry)

    @field_validator("memories", mode="before")
    @classmethod
    def _without_those_turned_off(cls, memories: object) -> object:
        if isinstance(memories, dict):
            return {name: entry for name, entry in memories.items() if entry is not None}
        return {} if memories is None else memories

    @field_validator("moda")
    @classmethod
    def _depth_heads_that_fit(cls, moda: MoDAConfig | None, info: ValidationInfo) -> MoDAConfig | None:
        """Unless they are given: the first of 2, 3 and 1 that divides the query heads."""
        if moda is None or not moda.depth or "depth_kv_heads" in moda.model_fields_set:
            return moda
        heads = info.data.get("num_attention_heads", 1)
        fitting = next(count for count in (2, 3, 1) if heads % count == 0)
        return moda.model_copy(update={"depth_kv_heads": fitting})

    @model_validator(mode="after")
    def _shapes_fit(self) -> Self:
        heads = self.num_attention_heads
        if self.hidden_size % (2 * heads):
            raise ValueError(
                f"hidden_size {self.hidden_size} does not split into num_attention_heads={heads} heads of even width; "
                f"use a multiple of {2 * heads}"
            )
        shared = {"num_key_value_heads": self.num_key_value_heads}
        if self.moda and self.moda.depth:
            shared["moda.depth_kv_heads"] = self.moda.depth_kv_heads
        for key, count in shared.items():
            if heads % count:
                divisors = [n for n in range(1, heads + 1) if heads % n == 0]
                raise ValueError(f"{key}={count} must divide num_attention_heads={heads}; use one of {divisors}")
        return self

    @model_validator(mode="after")
    def _each_memory_has_a_layer(self) -> Self:
        strides = {f"memories.{name}": entry.stride for name, entry in self.memories.items()}
        if self.dsrn:
            strides["dsrn"] = self.dsrn.stride
        for key, stride in strides.items():
            if stride > self.num_hidden_layers:
                raise ValueError(
                    f"{key}.stride={stride} leaves no injector in {self.num_hidden_layers} layers; "
                    f"use at most {self.num_hidden_layers}, or model.{key}=null"
                )
        return self


class TrainConfig(Section):
    steps: PositiveInt
    frozen_steps: NonNegativeInt = 0
    micro_batch: PositiveInt | Literal["auto"] = 1
    memory_gib: PositiveFloat | None = None
    carry: Literal["detached", "exact", "none"] = "detached"
    zero: Annotated[int, Field(ge=1, le=3)] | Literal["auto"] = "auto"
    context_parallel: PositiveInt | None = None
    hpz: PositiveInt | None = None
    keep_weights: bool | None = None
    offload_state: bool | None = None
    offload_optimizer: bool = False
    precision: Literal["bf16", "fp32"] = "bf16"
    fp8: bool = False
    compile: bool | None = None
    cuda_graph: bool = True
    kernels: Literal["triton", "numba", "portable"] | None = None
    activation_checkpointing: bool = False
    profile: tuple[PositiveInt, ...] = ()
    skip_spikes: PositiveFloat | None = None
    max_skipped_steps: NonNegativeInt = 10
    hang_minutes: PositiveFloat = 30.0
    max_restarts: NonNegativeInt = 5

    @property
    def first_micro_batch(self) -> int:
        """The size from which `auto` grows."""
        return 1 if self.micro_batch == "auto" else self.micro_batch

    @property
    def zero_stage(self) -> int:
        """`auto` is 1 until a job has chosen a stage for its devices."""
        return 1 if self.zero == "auto" else self.zero

    @field_validator("micro_batch", "zero", mode="wrap")
    @classmethod
    def _one_message(cls, value: object, validate: ValidatorFunctionWrapHandler, info: ValidationInfo) -> object:
        try:
            return validate(value)
        except ValidationError:
            numbers = "1, 2 or 3" if info.field_name == "zero" else "a whole number above 0"
            raise ValueError(f"use auto or {numbers}, not {value!r}") from None


class OptimizerConfig(Section):
    name: Literal["adamw", "muon"] = "adamw"
    lr: NonNegativeFloat = 3e-4
    betas: tuple[Beta, Beta] = (0.9, 0.95)
    eps: PositiveFloat = 1e-8
    momentum: Beta = 0.95
    weight_decay: NonNegativeFloat = 0.1
    clip: PositiveFloat | None = 1.0
    schedule: Literal["cosine", "wsd"] = "cosine"
    warmup_steps: NonNegativeInt = 0
    backbone_lr: NonNegativeFloat | None = None
    backbone_warmup_steps: NonNegativeInt | None = None
    decay_share: Share = 0.2
    final_lr_share: Share = 0.1


class EvalConfig(Section):
    every: PositiveInt = 500
    tokens: PositiveInt | None = 4_194_304
    recall: tuple[PositiveInt, ...] = ()
    pictures: bool = True
    prompts: tuple[Name, ...] = ()
    sample_tokens: PositiveInt = 64


class CheckpointConfig(Section):
    every: PositiveInt = 500
    minutes: PositiveFloat | None = 30.0
    keep: PositiveInt = 3
    milestones: PositiveInt | None = None
    url: Url | None = None
    branch_from: FolderOrUrl | None = None

    def is_milestone(self, step: int) -> bool:
        return self.milestones is not None and step % self.milestones == 0


class LogConfig(Section):
    deepspeed: bool = False
    peak_tflops: PositiveFloat | None = None


class Config(Section):
    run_dir: Folder
    seed: NonNegativeInt = 0
    model: ModelConfig
    data: DataConfig
    train: TrainConfig
    optimizer: OptimizerConfig = OptimizerConfig()
    eval: EvalConfig = EvalConfig()
    checkpoint: CheckpointConfig = CheckpointConfig()
    log: LogConfig = LogConfig()

    @property
    def run_folder(self) -> Path:
        return Path(self.run_dir).expanduser().absolute()

    @property
    def evaluates(self) -> bool:
        return bool(self.data.held_out or self.eval.recall)

    @model_validator(mode="after")
    def _a_cut_to_cross(self) -> Self:
        if self.train.carry == "exact" and self.data.chunks_per_step < 2:
            raise ValueError("train.carry=exact crosses the cuts inside a step; use data.chunks_per_step=2 or more")
        return self

    @model_validator(mode="after")
    def _fp8_fits(self) -> Self:
        if self.train.fp8 and self.train.precision != "bf16":
            raise ValueError("train.fp8 needs train.precision=bf16")
        sizes = (self.model.hidden_size, self.model.intermediate_size, self.data.chunk)
        if self.train.fp8 and any(size % 16 for size in sizes):
            raise ValueError(
                "train.fp8 needs multiples of 16 as model.hidden_size, model.intermediate_size and data.chunk"
            )
        return self

    @model_validator(mode="after")
    def _something_learns(self) -> Self:
        if self.train.frozen_steps and not self.model.has_memory:
            raise ValueError("train.frozen_steps leaves nothing to learn in a model without a memory; set it to 0")
        return self
