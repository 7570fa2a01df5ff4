"""The instructions that an embedding model's files put before a text, by name."""

import msgspec


class Prompts(msgspec.Struct, frozen=True):
    texts: dict[str, str] = {}
    default_name: str | None = None
    are_pooled: bool = True  # if not, the mean leaves their positions out

    def named(self, name: str | None) -> str:
        """No name, or an empty one, means no prompt."""
        if name and name not in self.texts:
            raise ValueError(f"prompt_name is {name!r:.100}, and this model's prompts are {list(self.texts)}")
        return self.texts[name] if name else ""
