"""The machines and the training runs that are modelled on them. The machines' figures are assumptions."""

from dataclasses import dataclass, replace

from tests.sim import Machine

GIB = 1 << 30

MACHINES = {
    "4090": Machine(24 * GIB, 140e12, 0.9e12, link=25e9, cores=8, ram_bandwidth=70e9, disk=6e9),
    "H100": Machine(80 * GIB, 600e12, 3e12, link=50e9, cores=16, ram_bandwidth=150e9, disk=6e9),
}


@dataclass(frozen=True)
class Llama:
    hidden: int
    intermediate: int
    layers: int
    heads: int
    key_value_heads: int
    vocabulary: int = 128256
    tied: bool = False

    @property
    def key_width(self) -> int:
        return self.hidden * self.key_value_heads // self.heads

    @property
    def linears(self) -> list[tuple[int, int]]:
        """The sizes of one layer's matrices."""
        widths = 2 * [self.hidden, self.key_width] + 3 * [self.intermediate]
        return [(self.hidden, width) for width in widths]

    @property
    def layer_weights(self) -> int:
        return sum(rows * columns for rows, columns in self.linears)

    @property
    def parameters(self) -> int:
        norms = (2 * self.layers + 1) * self.hidden
        return self.layers * self.layer_weights + (1 if self.tied else 2) * self.vocabulary * self.hidden + norms


@dataclass(frozen=True)
class Case:
    """AdamW with clipping, in bf16-mixed. A budget of None is all of the device, or ample RAM."""

    model: Llama
    sequences: int = 1
    tokens: int = 2048  # In a sequence.
    accumulate: int = 1
    device_budget: int | None = None
    ram_budget: int | None = None
    lora_rank: int = 0  # On all of a layer's matrices.
    checkpointing: bool = False  # The model's own.
    base: str | None = None  # The format of the frozen matrices under LoRA.

    @property
    def adapters(self) -> int:
        return self.model.layers * self.lora_rank * sum(map(sum, self.model.linears))

    def shrunk(self, factor: int) -> "Case":
        """Divide every width and the tokens by `factor`, and so all sizes by its square."""
        model = self.model
        # As few heads as keep their ratio, since what is kept for each head and token shrinks only once.
        heads = (model.heads // model.key_value_heads, 1) if factor > 1 else (model.heads, model.key_value_heads)
        widths = {name: getattr(model, name) for name in ("hidden", "intermediate", "vocabulary")}
        if uneven := [size for size in (*widths.values(), self.tokens, self.lora_rank) if size % factor]:
            raise ValueError(f"{factor} doesn't divide {uneven}. Shrink by a factor that does.")
        widths = {name: width // factor for name, width in widths.items()}
        return replace(
            self,
            model=replace(model, heads=heads[0], key_value_heads=heads[1], **widths),
            tokens=self.tokens // factor,
            lora_rank=self.lora_rank // factor,
            device_budget=self.device_budget and self.device_budget // factor**2,
            ram_budget=self.ram_budget and self.ram_budget // factor**2,
        )


LLAMA_1B = Llama(2048, 8192, 16, 32, 8, tied=True)
LLAMA_3B = Llama(3072, 8192, 28, 24, 8, tied=True)
LLAMA_8B = Llama(4096, 14336, 32, 32, 8)

CASES = {
    "8B 2k": Case(LLAMA_8B),
    "8B 16k": Case(LLAMA_8B, sequences=8),
    "8B 8x2k accumulated": Case(LLAMA_8B, accumulate=8),
    "3B 8x2k accumulated": Case(LLAMA_3B, accumulate=8),
    "1B 2k in 6 GiB": Case(LLAMA_1B, device_budget=6 * GIB),
    "LoRA 8B 2k in 10 GiB": Case(LLAMA_8B, device_budget=10 * GIB, lora_rank=32),
    "8B 16k, 64 GiB of RAM": Case(LLAMA_8B, sequences=8, ram_budget=64 * GIB),
}
