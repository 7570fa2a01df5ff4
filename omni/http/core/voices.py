"""The recordings that clients have uploaded under a name, to have their voices cloned."""

import re
import reprlib
from pathlib import Path
from typing import Annotated, Any, Literal
from urllib.parse import quote, unquote

import msgspec

from omni.config import MB
from omni.errors import LaunchError, RequestError, reraising

MAX_SAMPLE_MB = 10
_MAX_TOTAL_MB = 256  # of one key
_KEY_FOLDER = "key-"
_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,63}")
# OpenAI's clients must name a voice, and know only these. Each means the default one, unless an upload has its name.
_DEFAULT_NAMES = frozenset(
    ("alloy", "ash", "ballad", "cedar", "coral", "echo", "fable", "marin", "nova", "onyx", "sage", "shimmer", "verse")
)
DEFAULT = "default"

Words = Annotated[str, msgspec.Meta(max_length=4096)]


class Voice(msgspec.Struct, kw_only=True, forbid_unknown_fields=True):
    """Also its file in --voices-dir, as JSON."""

    version: Literal[1]
    name: str
    consent: Words
    created_at: int
    mime_type: str
    ref_text: Words | None = None
    speaker_description: Words | None = None
    audio: bytes  # as it was uploaded

    @property
    def listing(self) -> dict[str, Any]:
        fields = msgspec.structs.asdict(self) | {"version": None, "audio": None, "file_size": len(self.audio)}
        return {name: value for name, value in fields.items() if value is not None}


class VoicesByKey:
    """A named key's voices are in a folder of their own, inside --voices-dir."""

    def __init__(self, folder: str | None) -> None:
        self._folder = None if folder is None else Path(folder).expanduser()
        self._by_key = {"": Voices(self._folder)}
        for own in self._folder.glob(f"{_KEY_FOLDER}*/") if self._folder else ():
            self._by_key[unquote(own.name.removeprefix(_KEY_FOLDER))] = Voices(own)

    def of(self, key_name: str) -> "Voices":
        if key_name not in self._by_key:
            self._by_key[key_name] = Voices(self._folder and self._folder / (_KEY_FOLDER + quote(key_name, safe="")))
        return self._by_key[key_name]


class Voices:
    def __init__(self, folder: Path | None) -> None:
        self._folder = folder
        self.uploaded: dict[str, Voice] = {}  # by name, in lower case
        if self._folder is not None:
            with reraising(OSError, LaunchError, "--voices-dir"):
                self._folder.mkdir(parents=True, exist_ok=True)
            for file in sorted(self._folder.glob("*.json")):
                with reraising((OSError, ValueError), LaunchError, f"can't read the voice {file}"):
                    self.uploaded[file.stem.lower()] = msgspec.json.decode(file.read_bytes(), type=Voice)

    def options(self, name: str | None) -> dict[str, Any]:
        """The client options that choose this voice."""
        if name is not None and (voice := self.uploaded.get(name.lower())):
            return {"ref_audio": voice.audio, "ref_text": voice.ref_text}
        return {"speaker": None if name == DEFAULT or name in _DEFAULT_NAMES else name}

    def add(self, voice: Voice) -> bool:
        """Whether it took another's place."""
        if not _NAME.fullmatch(voice.name) or (key := voice.name.lower()) == DEFAULT:
            rule = f"1 to 64 letters, digits, dots, dashes and underscores, begin with no mark, and not be {DEFAULT!r}"
            raise RequestError(f"name is {reprlib.repr(voice.name)}: it must have {rule}")
        if sum(len(each.audio) for each in (self.uploaded | {key: voice}).values()) > _MAX_TOTAL_MB * MB:
            raise RequestError(f"the uploaded voices would pass {_MAX_TOTAL_MB} MB: delete some")
        if self._folder is not None:
            (partial := self._folder / f"{key}.partial").write_bytes(msgspec.json.encode(voice))
            partial.replace(self._folder / f"{key}.json")
        replaces, self.uploaded[key] = key in self.uploaded, voice
        return replaces

    def remove(self, name: str) -> bool:
        if (key := name.lower()) not in self.uploaded:
            return False
        if self._folder is not None:
            (self._folder / f"{key}.json").unlink(missing_ok=True)
        del self.uploaded[key]
        return True
