"""Train from a YAML file: `python examples/train.py fit --config examples/configs/finetune.yaml`."""

from language import LanguageModel, Text
from lightning.pytorch.cli import LightningArgumentParser, LightningCLI


class TextCLI(LightningCLI):
    def add_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        parser.link_arguments("model.init_args.name", "data.name")


if __name__ == "__main__":
    TextCLI(LanguageModel, Text, subclass_mode_model=True, seed_everything_default=0)
