"""The arguments of each stage of `make gpu`, for the tests of the commands that they run."""

from tools.gpu import stages

STAGES = {name: list(stage.arguments) for name, stage in stages.STAGES.items()}
