"""Builds a GGUF file's tokenizer from its metadata, to give llama.cpp's ids, and saves it in transformers' format."""

import json
import re
from pathlib import Path
from typing import Any

from gguf import TokenType
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from omni.gguf.metadata import Metadata
from omni.gguf.splits import SPLITS, Split

_SPACE = "\u2581"  # as SentencePiece writes one
_KINDS = ("llama", "gpt2", "gemma4")
# Where one of these keys goes unread here, it has no effect on llama.cpp's ids either.
_HARMLESS_KEYS = (
    r"scores|merges|pre|token_type_count|add_(bos|sep)_token|add_space_prefix|remove_extra_whitespaces"
    r"|precompiled_charsmap|clean_spaces|normalizer\.(nfc|lowercase|strip_accents)"
    r"|add_(unknown|padding|seperator|cls|mask)_token"  # Ollama writes one for each marker
)

_BAR, _LOW = "\uff5c", "\u2581"  # DeepSeek's tokens have these for "|" and "_"
_ENDS = (
    *("<|eot_id|>", "<|eom_id|>", "<|eot|>", "<|im_end|>", "<|ifm|im_end|>", "<|end|>", "<|endoftext|>"),
    *("<|end_of_text|>", "<|return|>", "<|call|>", "<|calls|>", "<|flush|>", "<|tool_response>", "<turn|>"),
    *("<end_of_turn>", "<end_of_utterance>", "</s>", "<eos>", "<EOT>", "_<EOT>", "[EOT]", "[EOS]", "[e~["),
    f"<{_BAR}end{_LOW}of{_LOW}sentence{_BAR}>",
)
# The markers of fill-in-the-middle, by the names of their keys. The first three end a reply.
_INFILL = {
    "fim_pad": "<|fim_pad|> <fim-pad> <fim_pad> <PAD> [PAD]",
    "fim_rep": "<|fim_repo|> <|repo_name|> <fim-repo> <REPO> <reponame>",
    "fim_sep": "<|file_sep|>",
    "fim_pre": f"<|fim_prefix|> <fim-prefix> <fim_prefix> <{_BAR}fim{_LOW}begin{_BAR}> <PRE> {_LOW}<PRE>",
    "fim_suf": f"<|fim_suffix|> <fim-suffix> <fim_suffix> <{_BAR}fim{_LOW}hole{_BAR}> <SUF> {_LOW}<SUF>",
    "fim_mid": f"<|fim_middle|> <fim-middle> <fim_middle> <{_BAR}fim{_LOW}end{_BAR}> <MID> {_LOW}<MID>",
}
_OLDER_KEYS = {"fim_pre": "prefix", "fim_suf": "suffix", "fim_mid": "middle"}
# Special in gpt-oss's and Gemma's own tokenizers. llama.cpp makes text of most, for its own parser of replies.
_CHAT_MARKERS = (
    *("<|channel|>", "<|message|>", "<|start|>", "<|constrain|>"),
    "<start_of_turn>",
    *("<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>", "<tool_response|>", '<|"|>'),
)


class Vocabulary:
    """The tokens, and the roles that llama.cpp gives them. It knows many of those only by their text."""

    def __init__(self, settings: Metadata, default_ids: dict[str, int]) -> None:
        """`settings` are the keys under `tokenizer.ggml`."""
        self._settings = settings
        self.tokens: list[str] = [text or f"[EMPTY_{at}]" for at, text in enumerate(settings.get("tokens"))]
        self.ids = {text: at for at, text in enumerate(self.tokens)}
        if len(self.ids) < len(self.tokens):
            twice = next(text for at, text in enumerate(self.tokens) if self.ids[text] != at)
            raise ValueError(f"its tokenizer has the token {twice!r} twice")
        self.types: list[int] = list(settings.get("token_type", [TokenType.NORMAL] * len(self.tokens)))
        self.bos, self.eos = (self._id_of(role, default_ids.get(role)) for role in ("bos", "eos"))
        self.end_ids = self._find_ends()
        settings.pass_over(r"(unknown|padding|seperator|cls|mask)_token_id")

    def added_tokens(self, *, is_phi3: bool = False) -> list[AddedToken]:
        """Those that are cut out of a text before anything else is done to it."""
        return [
            AddedToken(
                text,
                special=kind != TokenType.USER_DEFINED,
                normalized=False,
                rstrip=is_phi3 and text not in ("<unk>", "<s>", "<|endoftext|>"),
            )
            for text, kind in zip(self.tokens, self.types, strict=False)
            if kind in (TokenType.CONTROL, TokenType.USER_DEFINED, TokenType.UNKNOWN)
        ]

    def _id_of(self, role: str, default: int | None = None) -> int | None:
        token_id = self._settings.get(f"{role}_token_id", None)
        return next((each for each in (token_id, default) if each in range(len(self.tokens))), None)

    def _find_ends(self) -> list[int]:
        """Also corrects the types of the tokens that it finds by their text."""
        texts = self.ids.keys() & _ENDS
        if "</s>" in texts and self.types[self.ids["</s>"]] != TokenType.CONTROL:  # in Gemma and Qwen it is HTML
            texts.discard("</s>")
        for text in texts | (self.ids.keys() & _CHAT_MARKERS):
            self.types[self.ids[text]] = TokenType.CONTROL
        infill_ids = [self._infill_id(role, each.split()) for role, each in _INFILL.items()]
        listed = [self.eos, self._id_of("eot"), self._id_of("eom"), *infill_ids[:3]]
        listed += self._settings.get("eos_token_ids", [])  # Ollama's, from the checkpoint's generation_config.json
        texts |= {self.tokens[each] for each in listed if each is not None and 0 <= each < len(self.tokens)}
        if texts & {"<|call|>", "<|calls|>"} and texts & {"<|return|>", "<|flush|>"}:  # it ends only part of a reply
            texts.discard("<|end|>")
        return sorted(self.ids[text] for text in texts)

    def _infill_id(self, role: str, texts: list[str]) -> int | None:
        token_id = self._id_of(_OLDER_KEYS.get(role, role), self._id_of(role))
        if token_id is None and (text := next((text for text in texts if text in self.ids), None)):
            token_id = self.ids[text]
            self.types[token_id] = TokenType.CONTROL
        return token_id


def save_tokenizer(metadata: Metadata, folder: Path) -> list[int]:
    """Gives the ids of the tokens that end a reply."""
    settings = metadata.within("tokenizer.ggml")
    if (kind := settings.get("model", "none")) in ("none", "no_vocab"):
        metadata.pass_over(r"tokenizer\..*")
        ends = (settings.get(f"{role}_token_id", None) for role in ("eos", "eot", "eom"))
        return [token_id for token_id in ends if token_id is not None]
    if kind not in _KINDS:
        raise ValueError(f"its tokenizer is of the kind {kind}, and the kinds that load are {', '.join(_KINDS)}")
    vocabulary = Vocabulary(settings, {"bos": 1, "eos": 2} if kind == "llama" else {})
    is_gemma = metadata.get("general.architecture", "").startswith("gemma")
    if kind == "llama":
        adds_space = settings.get("add_space_prefix", not is_gemma)  # Google's own files lack the key
        codec, adds_bos = _sentencepiece(settings, vocabulary, adds_space), settings.get("add_bos_token", True)
    elif kind == "gemma4":
        codec, adds_bos = _gemma4(settings, vocabulary), True  # whatever the file says
    else:
        split = _split_of(settings)
        codec, adds_bos = _byte_level(settings, vocabulary, split), settings.get("add_bos_token", split.adds_bos)
    is_named_phi3 = bool(re.search("phi-?3", metadata.get("general.name", ""), re.IGNORECASE))
    is_phi3 = is_named_phi3 or (kind == "llama" and metadata.get("general.architecture", "") == "phi3")
    codec.add_tokens(vocabulary.added_tokens(is_phi3=is_phi3))
    codec.post_processor = _markers(vocabulary, adds_bos, settings.get("add_eos_token", False))
    codec.save(str(folder / "tokenizer.json"), pretty=False)
    (folder / "tokenizer_config.json").write_text(json.dumps(_chat_settings(metadata, vocabulary, adds_bos)))
    settings.pass_over(_HARMLESS_KEYS)
    metadata.pass_over(r"tokenizer\.huggingface\.json")
    return vocabulary.end_ids


def _split_of(settings: Metadata) -> Split:
    if (name := settings.get("pre", "") or "default") not in SPLITS:
        raise ValueError(f"its tokenizer splits text as {name}, and the ways that load are {', '.join(SPLITS)}")
    return SPLITS[name]


def _byte_level(settings: Metadata, vocabulary: Vocabulary, split: Split) -> Tokenizer:
    settings.require("metaspace.prepend_scheme", "never")
    codec = Tokenizer(models.BPE(vocabulary.ids, _listed_merges(settings), ignore_merges=split.takes_whole_words))
    if settings.get("normalizer.nfc", False):
        codec.normalizer = normalizers.NFC()
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    cuts = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in split.patterns]
    # A byte with no token is dropped, and its neighbours must not merge across the gap.
    gaps = [pre_tokenizers.Split(byte, "removed") for byte in sorted(to_bytes.alphabet()) if byte not in vocabulary.ids]
    codec.pre_tokenizer = pre_tokenizers.Sequence([*cuts, to_bytes, *gaps])
    # An added token is plain text, but the decoder would take the letters of one such as "Grüße" for bytes.
    alphabet = set(to_bytes.alphabet())
    plain = [
        decoders.Replace(Regex(rf"\A{re.escape(text)}\z"), to_bytes.pre_tokenize_str(text)[0][0])
        for text in (token.content for token in vocabulary.added_tokens())
        if not text.isascii() and alphabet.issuperset(text)
    ]
    codec.decoder = decoders.Sequence([*plain, decoders.ByteLevel()])
    return codec


def _gemma4(settings: Metadata, vocabulary: Vocabulary) -> Tokenizer:
    settings.require("metaspace.prepend_scheme", "never")
    codec = _with_visible_spaces(vocabulary, _listed_merges(settings), adds_space=False)
    codec.pre_tokenizer = pre_tokenizers.Split(Regex(r"\n+"), "isolated")
    return codec


def _sentencepiece(settings: Metadata, vocabulary: Vocabulary, adds_space: bool) -> Tokenizer:
    settings.pass_over(r"metaspace\.prepend_scheme")
    merges = _merges_by_score(vocabulary, settings.get("scores"))
    if merges is None and not settings.get("merges", None):
        raise ValueError(
            "its tokenizer.ggml.scores are all the same, so they don't say which tokens to make first: convert it "
            "again from a folder that has tokenizer.model, or serve that checkpoint"
        )
    merges = _listed_merges(settings) if merges is None else merges
    return _with_visible_spaces(vocabulary, merges, adds_space=adds_space)


def _merges_by_score(vocabulary: Vocabulary, scores: list[float]) -> list[tuple[str, str]] | None:
    """SentencePiece joins the two neighbours that make the best token. None if all tokens have the same score."""
    ids = vocabulary.ids
    merges = [
        (text[:cut], text[cut:])
        for text in vocabulary.tokens
        for cut in range(1, len(text))
        if text[:cut] in ids and text[cut:] in ids
    ]
    made = {ids[left + right] for left, right in merges}
    normal = [token_id for token_id in made if vocabulary.types[token_id] == TokenType.NORMAL]
    if len(normal) > 1 and len({scores[token_id] for token_id in normal}) == 1:
        return None
    # Among equal scores llama.cpp takes the leftmost pair. Those are runs of spaces, which so grow from the left.
    return sorted(merges, key=lambda pair: (-scores[ids[pair[0] + pair[1]]], -len(pair[0])))


def _with_visible_spaces(vocabulary: Vocabulary, merges: list[tuple[str, str]], *, adds_space: bool) -> Tokenizer:
    unknown = "<unk>" if "<unk>" in vocabulary.ids else None  # for a vocabulary with no bytes to fall back on
    codec = Tokenizer(models.BPE(vocabulary.ids, merges, byte_fallback=True, unk_token=unknown))
    encoding: list[Any] = [normalizers.Replace(" ", _SPACE)]
    decoding: list[Any] = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    if adds_space:
        encoding.insert(0, normalizers.Prepend(_SPACE))
        decoding.append(decoders.Strip(" ", left=1))
    codec.normalizer, codec.decoder = normalizers.Sequence(encoding), decoders.Sequence(decoding)
    return codec


def _listed_merges(settings: Metadata) -> list[tuple[str, str]]:
    cuts = ((merge, merge.index(" ", 1)) for merge in dict.fromkeys(settings.get("merges")))
    return [(merge[:cut], merge[cut + 1 :]) for merge, cut in cuts]


def _markers(vocabulary: Vocabulary, adds_bos: bool, adds_eos: bool) -> processors.TemplateProcessing:
    """The tokens that go around a text."""
    wanted = {"bos": vocabulary.bos} if adds_bos else {}
    wanted |= {"eos": vocabulary.eos} if adds_eos else {}
    markers = []
    for role, token_id in wanted.items():
        if token_id is None:
            raise ValueError(f"its tokenizer adds a {role} token, and it lacks the key tokenizer.ggml.{role}_token_id")
        markers.append({"id": role, "ids": [token_id], "tokens": [vocabulary.tokens[token_id]]})
    pieces = [piece for piece in ("bos", "$A", "eos") if piece == "$A" or piece in wanted]
    return processors.TemplateProcessing(pieces, special_tokens=markers)


def _chat_settings(metadata: Metadata, vocabulary: Vocabulary, adds_bos: bool) -> dict[str, Any]:
    # transformers makes a special token of any that it is told of, so an ordinary one is named only to the template.
    settings: dict[str, Any] = {}
    ordinary = ""
    for name, token_id in ("bos_token", vocabulary.bos), ("eos_token", vocabulary.eos):
        if token_id is not None and vocabulary.types[token_id] == TokenType.NORMAL:
            ordinary += f"{{% set {name} = {vocabulary.tokens[token_id]!r} %}}"
        elif token_id is not None:
            settings[name] = vocabulary.tokens[token_id]
    keys = {name: f"tokenizer.chat_template.{name}" for name in metadata.get("tokenizer.chat_templates", [])}
    bos_text = vocabulary.tokens[vocabulary.bos] if adds_bos and vocabulary.bos is not None else ""
    templates = []
    for name, key in (keys | {"default": "tokenizer.chat_template"}).items():
        if template := metadata.get(key, None):
            # llama.cpp begins a chat as it begins any text, and here only the template can.
            start = "" if "bos_token" in template or bos_text in template else "{{ bos_token }}"
            templates.append({"name": name, "template": ordinary + start + template})
    metadata.pass_over(r"tokenizer\.chat_template\..*")
    return settings | {"chat_template": templates or None}
