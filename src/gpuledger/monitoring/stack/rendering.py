"""Collects rendered files, and the commands that apply them, in memory."""

from dataclasses import dataclass, field

from gpuledger.monitoring.stack.documents import yaml_text

INSTRUCTIONS = "APPLY.md"
_VARIABLES = {
    "SOURCE": "the folder with gpuledger's source",
    "REGISTRY": "a path in your own registry that the cluster can pull from, such as `registry.example.org/gpus`",
    "SECRETS": "a private folder for passwords and tokens, outside this one",
    "SETTINGS": "the path of your settings file",
}


@dataclass
class Rendering:
    files: dict[str, str] = field(default_factory=dict)
    steps: list[tuple[str, list[str]]] = field(default_factory=list)
    """Each step is an instruction for the operator, with its commands if it has any."""

    def add_yaml(self, path: str, *documents: object) -> None:
        self.files[path] = yaml_text(*documents)

    def step(self, text: str, *commands: str) -> None:
        self.steps.append((text, list(commands)))

    @property
    def commands(self) -> list[str]:
        return [command for _, commands in self.steps for command in commands]

    def instructions(self) -> str:
        parts = ["# Applying this stack", "Written by `gpuledger stack render`. Run the commands in this folder."]
        used = " ".join(self.commands)
        if variables := [f"- `{name}`: {meaning}" for name, meaning in _VARIABLES.items() if f"${name}" in used]:
            parts += ["First set these variables in your shell:", "\n".join(variables)]
        for number, (text, commands) in enumerate(self.steps, 1):
            parts.append(f"{number}. {text}")
            if commands:
                parts.append("\n".join(["```sh", *commands, "```"]))
        return "\n\n".join(parts) + "\n"
