"""Types, ranges and DeepSpeed's defaults for the honoured keys. A field left at `None` is absent or "auto"."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, TypeVar

from pydantic import (
    AfterValidator,
    AliasChoices,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    ValidationError,
    field_validator,
    model_validator,
)

from lightning_offload.integrations.deepspeed.keys import AUTO

# The least ZeRO stage under which each section has an effect.
OFFLOAD_STAGES = {"offload_optimizer": 1, "offload_param": 3}
Lower = BeforeValidator(lambda value: value.lower() if isinstance(value, str) else value)


def _dtype_name(value: Any) -> str:
    name = str(value).lower().removeprefix("torch.")
    return {"fp16": "float16", "half": "float16", "bf16": "bfloat16"}.get(name, name)


class Section(BaseModel):
    """An object in a config. Its keys have been checked already."""

    model_config = ConfigDict(allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _drop_auto(cls, values: Any) -> Any:
        return {key: value for key, value in values.items() if value != AUTO} if isinstance(values, dict) else values


SectionT = TypeVar("SectionT", bound=Section)


def parse(section: type[SectionT], values: Mapping[str, Any], prefix: str = "") -> SectionT:
    """Return `values` as a `section`, or raise an error that names each bad key and its value."""
    try:
        return section.model_validate(values)
    except ValidationError as error:
        faults = {}
        for fault in error.errors():
            # Inside a union, the location ends with the name of the member that was tried.
            path = prefix + ".".join(part for part in map(str, fault["loc"]) if part.isidentifier())
            if fault["type"] == "value_error":
                faults[path] = str(fault["ctx"]["error"])
            elif fault["type"] == "missing":
                faults[path] = f"{path!r} is missing. Add it."
            else:
                faults.setdefault(path, f"{path!r} is {fault['input']!r}. {fault['msg']}.")
        raise ValueError("\n".join(faults.values())) from None


class Fp16(Section):
    enabled: bool | None = None
    loss_scale: NonNegativeFloat = 0
    initial_scale_power: int = Field(default=16, ge=0, lt=128)
    loss_scale_window: PositiveInt = 1000
    hysteresis: NonNegativeInt = 2
    consecutive_hysteresis: bool = False
    min_loss_scale: PositiveFloat = 1

    @model_validator(mode="before")
    @classmethod
    def _drop_idle(cls, values: Any) -> Any:
        """DeepSpeed checks the keys of a dynamic loss scale only when it has one."""
        if isinstance(values, dict) and (
            values.get("enabled") is False or values.get("loss_scale", 0) not in (0, AUTO)
        ):
            return {key: value for key, value in values.items() if key in ("enabled", "loss_scale")}
        return values


class Bf16(Section):
    enabled: bool | None = None


class Autocast(Section):
    enabled: bool = False
    dtype: Annotated[Literal["float16", "bfloat16"], BeforeValidator(_dtype_name)] = "float16"


class Offload(Section):
    device: Annotated[Literal["none", "cpu", "nvme"], Lower] = "none"
    nvme_path: str | None = None


class Zero(Section):
    stage: int = Field(default=0, ge=0, le=3)
    offload_param: Offload = Offload()
    offload_optimizer: Offload = Offload()
    cpu_offload: bool = False
    cpu_offload_param: bool = Field(
        default=False, validation_alias=AliasChoices("cpu_offload_param", "cpu_offload_params")
    )

    @model_validator(mode="after")
    def _apply_old_keys(self) -> "Zero":
        for old, new in (("cpu_offload", "offload_optimizer"), ("cpu_offload_param", "offload_param")):
            if getattr(self, old):
                if new in self.model_fields_set:
                    raise ValueError(f"'zero_optimization' has both {old!r} and its successor {new!r}. Remove {old!r}.")
                setattr(self, new, Offload(device="cpu"))
        return self

    @property
    def offloads(self) -> dict[str, Offload]:
        """The offload sections that are in force. DeepSpeed ignores those that the stage doesn't shard."""
        sections = {key: getattr(self, key) for key, stage in OFFLOAD_STAGES.items() if self.stage >= stage}
        return {key: to for key, to in sections.items() if to.device != "none"}


class Component(Section):
    """An optimizer or a scheduler. `params` keeps its "auto" values."""

    type: str
    params: dict[str, Any] = {}


class Config(Section):
    """A whole config."""

    train_batch_size: PositiveInt | None = None
    train_micro_batch_size_per_gpu: PositiveInt | None = None
    gradient_accumulation_steps: PositiveInt | None = None
    gradient_clipping: Annotated[float, AfterValidator(lambda limit: max(0.0, limit))] | None = None
    fp16: Fp16 = Fp16()
    bf16: Bf16 = Field(default=Bf16(), validation_alias=AliasChoices("bf16", "bfloat16"))
    torch_autocast: Autocast = Autocast()
    zero_optimization: Zero = Zero()
    optimizer: Component | None = None
    scheduler: Component | None = None

    @field_validator("zero_optimization", mode="before")
    @classmethod
    def _read_old_switch(cls, value: Any) -> Any:
        return {"stage": int(value)} if isinstance(value, bool) else value

    @field_validator("optimizer", "scheduler", mode="before")
    @classmethod
    def _drop_empty(cls, value: Any) -> Any:
        return value or None

    @model_validator(mode="after")
    def _one_precision(self) -> "Config":
        if self.fp16.enabled and self.bf16.enabled:
            raise ValueError("'fp16.enabled' and 'bf16.enabled' are both true. Keep one.")
        return self
