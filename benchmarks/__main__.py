"""The one entry. Only the chosen command is imported, since each needs packages that the others don't."""

import sys
from importlib import import_module

import typer

COMMANDS = {
    "figures": ("figures.run", "Measure docs/performance.md, or a part of it."),
    "against": ("tuning.against", "Time this checkout and another in turn."),
    "profile": ("tuning.profile", "Show where a workload's time goes on a CPU."),
    "sglang-overhead": ("tuning.sglang_overhead", "Time the SGLang backend against bare SGLang."),
    "gpu": ("gpu.targets", "Time the GPU path against its targets."),
    "gpu-report": ("gpu.report", "Test and time a GPU, and write a report."),
    "gpu-profile": ("gpu.profile", "Show where a workload's time goes on a GPU."),
    "census": ("checks.census", "Compare every model type with transformers."),
    "sglang-census": ("checks.sglang_models", "Do the same on SGLang."),
    "chat-templates": ("checks.chat_templates", "Try each published template's tool calls."),
    "clients": ("checks.clients", "Run the clients that are too large for the tests."),
    "gguf-architectures": ("checks.gguf_architectures", "Compare each architecture's GGUF files with transformers."),
    "gguf-tokenizers": ("checks.gguf_tokenizers", "Run llama.cpp's tokenizer tests."),
    "neighbours": ("checks.neighbours", "Send heavy requests beside a stream."),
    "soak": ("checks.soak", "Check every row of many clients, through kills and aborts."),
    "together": ("checks.together", "Run seeded sessions of random features together."),
}


def main(name: str = "--help", *arguments: str) -> None:
    if name not in COMMANDS:
        print("Usage: python -m benchmarks COMMAND [--help]\n")
        print(*(f"  {each:20}{about}" for each, (_, about) in COMMANDS.items()), sep="\n")
        sys.exit(None if name in ("-h", "--help") else f"\n{name!r} is no command")
    module = import_module(f"benchmarks.{COMMANDS[name][0]}")
    app = typer.Typer(add_completion=False, rich_markup_mode=None, pretty_exceptions_enable=False)
    app.command(help=module.__doc__)(module.main)
    app(arguments, prog_name=f"python -m benchmarks {name}")


if __name__ == "__main__":
    main(*sys.argv[1:])
