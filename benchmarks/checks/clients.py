"""Runs the clients that are too large for the tests against a local server, and prints a verdict for each.

Each is installed under build/clients, at its newest version, unless it is there already. It then asks two questions
that each take a tool call. The model is tiny, and the server steers it to write the calls and to quote their results,
so this tries the protocols and says nothing about any model's skill. It needs npm, which takes an
older AI SDK if Node.js is older than 22.
"""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from importlib.metadata import distributions
from pathlib import Path
from typing import Annotated

import typer

from benchmarks import servers
from benchmarks.choices import refuse_unknown
from tests.clients import ANSWERS, QUESTIONS, puppet_show
from tests.realtime.support import pcm, sound

PROGRAMS = Path(__file__).parent / "client_programs"
BUILD = servers.BUILD / "clients"
CONTEXT = 131_072  # a token is a byte, and a coding agent's prompt is long

CODEX_CONFIG = """
model_provider = "omni"
model_context_window = {context}
check_for_update_on_startup = false
analytics.enabled = false
feedback.enabled = false
features = {{ apps = false, plugins = false, remote_plugin = false, daemon_auto_start = false, daemon_updates = false }}

[model_providers.omni]
name = "omni-serve"
base_url = "{url}/v1"
"""


@dataclass
class Desk:
    """Where one client runs."""

    url: str
    installed: Path
    home: Path

    def run(self, *command: str | Path, **variables: str) -> list[str]:
        """The lines that it prints. It gets none of the user's settings or keys."""
        # The server is the proxy for every other host, and refuses to be one.
        fence = dict.fromkeys(("http_proxy", "https_proxy"), self.url) | {"no_proxy": "127.0.0.1"}
        variables |= fence | {name.upper(): value for name, value in fence.items()}
        variables |= {"PATH": os.environ["PATH"], "HOME": str(self.home), "DO_NOT_TRACK": "1"}
        variables |= {"GIT_CEILING_DIRECTORIES": str(self.home.parent)}
        done = subprocess.run(
            command, cwd=self.home, env=variables, input="", capture_output=True, text=True, timeout=300, check=True
        )
        return done.stdout.strip().splitlines()

    def recording(self, text: str) -> Path:
        (path := self.home / f"{text}.pcm").write_bytes(pcm(sound(text, 1)))
        return path


Trials = Iterator[tuple[str, list[str]]]  # each way of using a client, and the answers that it got


def ai_sdk(desk: Desk) -> Trials:
    program = shutil.copy(PROGRAMS / "ai_sdk.mjs", desk.installed)  # Node finds packages from the file's own folder
    for provider in "responses", "chat", "compatible", "anthropic":
        for manner in "whole", "streamed":
            yield f"{provider}, {manner}", desk.run("node", program, desk.url, provider, manner, *QUESTIONS)


def codex(desk: Desk) -> Trials:
    (settings := desk.home / ".codex").mkdir()
    (settings / "config.toml").write_text(CODEX_CONFIG.format(url=desk.url, context=CONTEXT))
    # It chooses its tools and its protocol's features by the model's name.
    for manner, flags in ("its default model", ()), ("a model that it doesn't know", ("--model", "any")):
        command = desk.installed / "node_modules/.bin/codex", "exec", "--skip-git-repo-check", *flags
        yield manner, desk.run(*command, QUESTIONS[0]) + desk.run(*command, "resume", "--last", QUESTIONS[1])


def claude_code(desk: Desk) -> Trials:
    launcher = desk.installed / "node_modules/@anthropic-ai/claude-code/cli-wrapper.cjs"  # it needs no install script
    command = "node", launcher, "--allowedTools=Bash(echo *)", "--print"
    variables = {"ANTHROPIC_BASE_URL": desk.url, "ANTHROPIC_API_KEY": "none", "ANTHROPIC_MODEL": "any"}
    variables |= {"CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1"}
    first = desk.run(*command, QUESTIONS[0], **variables)
    yield "print, continued", first + desk.run(*command, "--continue", QUESTIONS[1], **variables)


def livekit(desk: Desk) -> Trials:
    command = desk.installed / "bin/python", PROGRAMS / "livekit_agent.py", desk.url
    yield "two spoken turns", desk.run(*command, *map(desk.recording, QUESTIONS))


def pipecat(desk: Desk) -> Trials:
    command = desk.installed / "bin/python", PROGRAMS / "pipecat_bot.py", desk.url
    yield "a typed and a spoken turn", desk.run(*command, QUESTIONS[0], desk.recording(QUESTIONS[1]))


def from_npm(folder: Path, packages: list[str]) -> list[str]:
    """Installs them, and gives their versions."""
    manifests = [folder / "node_modules" / name / "package.json" for name in packages]
    if not all(map(Path.exists, manifests)):
        quiet = "--silent", "--no-audit", "--no-fund", "--no-update-notifier", "--ignore-scripts"
        subprocess.run(["npm", "install", "--prefix", folder, *quiet, *packages], check=True)
    return [json.loads(each.read_text())["version"] for each in manifests]


def from_pypi(folder: Path, packages: list[str]) -> list[str]:
    def versions() -> dict[str, str]:
        return {each.name: each.version for each in distributions(path=list(map(str, folder.glob("lib/*/site-*"))))}

    if not versions().keys() >= set(packages):
        subprocess.run([sys.executable, "-m", "venv", folder], check=True)
        subprocess.run([folder / "bin/pip", "install", "--quiet", "--no-compile", *packages], check=True)
    return [versions()[name] for name in packages]


CLIENTS: dict[str, tuple[Callable[[Desk], Trials], Callable[[Path, list[str]], list[str]], list[str]]] = {
    "ai-sdk": (ai_sdk, from_npm, ["ai", "@ai-sdk/openai", "@ai-sdk/openai-compatible", "@ai-sdk/anthropic"]),
    "codex": (codex, from_npm, ["@openai/codex"]),
    "claude-code": (claude_code, from_npm, ["@anthropic-ai/claude-code"]),
    "livekit": (livekit, from_pypi, ["livekit-agents", "livekit-plugins-openai"]),
    "pipecat": (pipecat, from_pypi, ["pipecat-ai"]),
}


def try_client(name: str, url: str) -> bool:
    trials, install, packages = CLIENTS[name]
    versions = install(BUILD / name, packages)
    print(f"{name}:", ", ".join(map(" ".join, zip(packages, versions, strict=True))), flush=True)
    is_right = True
    with tempfile.TemporaryDirectory(dir=BUILD) as home:  # Codex won't set itself up in the system's temporary folder
        try:
            for manner, answers in trials(Desk(url, BUILD / name, Path(home))):
                print(f"  {manner}:", "right" if answers == ANSWERS else f"wrong: {answers}", flush=True)
                is_right &= answers == ANSWERS
        except (subprocess.CalledProcessError, subprocess.TimeoutExpired) as error:
            print(f"  failed: {error}\n{(error.stdout or '')[-2000:]}\n{(error.stderr or '')[-2000:]}", flush=True)
            return False
    return is_right


def main(
    names: Annotated[list[str] | None, typer.Argument(help=f"Of {', '.join(CLIENTS)}. Default: all.")] = None,
    template: Annotated[str, typer.Option(help="One of TRL's chat templates, without .jinja.")] = "gptoss",
) -> None:
    refuse_unknown(names, CLIENTS)
    with tempfile.TemporaryDirectory() as folder, puppet_show(template, folder, CONTEXT) as http:
        verdicts = [try_client(name, http.url) for name in names or CLIENTS]
    sys.exit(not all(verdicts))
