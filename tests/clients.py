"""A server on which an unchanged client can hold turns with tool calls."""

from contextlib import contextmanager

from omni.pipeline import Pipeline
from tests.chat_templates import TOOLS, Puppet, Template, reply
from tests.http.support import gateway_for
from tests.pipeline.support import stage
from tests.puppeteer import DAY, QUOTE
from tests.servers import serve_in_thread
from tests.tiny_models import save_tiny_model

THOUGHT = "Hm."
QUESTIONS = ["Will it rain?", "And the day after?"]
ANSWERS = ["It says hail-101.", "It says hail-102."]  # only if the tool ran, and the whole history came back

_ECHO = f"echo hail-$((100 + {DAY}))"
_CALLS = {
    "forecast": {"day": int(DAY)},
    "exec_command": {"cmd": _ECHO},  # Codex's, for a model that it doesn't know
    "exec": {"input": f'text(await tools.exec_command({{cmd: "{_ECHO}"}}))'},  # Codex's, for its default model
    "Bash": {"command": _ECHO},  # Claude Code's
}


def forecast(day: int) -> str:
    """The weather on a day."""
    return f"hail-{100 + day}"


@contextmanager
def puppet_show(template_name, folder, context=8192):
    """Yields the `Http` of a pipeline that hears, thinks and speaks. A token is a byte."""
    save_tiny_model("qwen3", folder, vocab_size=384, max_position_embeddings=context, num_hidden_layers=1)
    puppet = Puppet(template := Template(template_name), folder)
    scripts = {
        "calls": {name: template.script(reply("", THOUGHT, [each], name), TOOLS)[0] for name, each in _CALLS.items()},
        "answer": template.script(reply(f"It says {QUOTE}.", THOUGHT))[0],
        "weights": str(puppet.folder / "model.safetensors"),
        "end_id": puppet.token_ids("")[0],
    }
    with serve_in_thread(model=str(folder), device="cpu", kv_cache_tokens=4 * context) as client:
        options = scripts | {"address": client.address}
        thinker = {"name": "thinker", "type": "tests.puppeteer.Puppeteer", "options": options}
        with (
            Pipeline([stage("ears", "Ears"), thinker, stage("voice", "Hum")]) as pipeline,
            gateway_for(pipeline) as http,
        ):
            yield http
