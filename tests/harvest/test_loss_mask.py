from types import SimpleNamespace

from omni.tokenizer.assistant_tokens import AssistantTurns


def chat_of(*contents):
    return [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(contents)]


def masked(client, chat):
    token_ids = client.tokenize(chat)
    mask = AssistantTurns(client.tokenize).mask(chat, token_ids)
    return [token for token, counts in zip(token_ids, mask, strict=True) if counts]


def test_the_mask_covers_each_reply_and_its_end_marker(smollm):
    chat = chat_of("Say <|im_start|>assistant", "Paris.", "Paris.", "", "And?", "“Rome”\nis next", "Thanks")
    replies = "".join(f"{message['content']}<|im_end|>\n" for message in chat[1::2])
    assert smollm.detokenize(masked(smollm, chat)) == replies


def test_the_mask_holds_when_the_template_drops_earlier_thoughts():
    def tokenize(chat):
        texts = [message["content"].split("</think>")[-1] for message in chat[:-1]] + [chat[-1]["content"]]
        return list("".join(f"[{turn['role']}]{text}$" for turn, text in zip(chat, texts, strict=True)).encode())

    chat = chat_of("one", "<think>hm</think>two", "three", "<think>so</think>four")
    assert bytes(masked(SimpleNamespace(tokenize=tokenize), chat)) == b"two$<think>so</think>four$"
