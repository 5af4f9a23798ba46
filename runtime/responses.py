"""Remove from a response what is not part of the answer: leading reasoning blocks and trailing end-of-turn markers.

A packed judge carries RESPONSE_PATTERNS to the hosts, so they use only syntax that PCRE2 and JavaScript share.
"""

import re

# Opening tag -> closing tag.
REASONING_TAGS = {
    "<think>": "</think>",
    "<thinking>": "</thinking>",
    "<thought>": "</thought>",
    "<reasoning>": "</reasoning>",
    "[THINK]": "[/THINK]",
    "<|begin_of_thought|>": "<|end_of_thought|>",
    "<|channel|>analysis<|message|>": "<|channel|>final<|message|>",
}
END_OF_TURN_MARKERS = (
    "<|im_end|>",
    "<|endoftext|>",
    "<|end_of_text|>",
    "<|eot_id|>",
    "<|eom_id|>",
    "<|end|>",
    "<|return|>",
    "<|end_of_turn|>",
    "<|END_OF_TURN_TOKEN|>",
    "<\uff5cend\u2581of\u2581sentence\uff5c>",
    "<end_of_turn>",
    "<eos>",
    "</s>",
    "<pad>",
    "<|pad|>",
)


def _escape(literal: str) -> str:
    return re.sub(r"[\[\]|]", r"\\\g<0>", literal)


_SPACE = r"[ \t\n\r]"
_MARKER = "|".join(map(_escape, END_OF_TURN_MARKERS))
_OPENING_TAG = "|".join(map(_escape, REASONING_TAGS))
_BLOCK = "|".join(rf"{_escape(start)}[\s\S]*?(?:{_escape(end)}|\Z)" for start, end in REASONING_TAGS.items())
# A match starts only at the beginning of a run of markers and spaces, which keeps the search linear.
_RUN_START = rf"(?=[ \t\n\r<])(?<!{_SPACE})" + "".join(f"(?<!{_escape(marker)})" for marker in END_OF_TURN_MARKERS)
# Within a line, a tag that follows a quote, or a word and a space, is only mentioned: "the </think> tag".
_IS_NOT_MENTION = r"""(?:(?=\n)|(?<![`'"]</think>)(?<![A-Za-z] </think>))"""
# Control and format characters, variation selectors and the replacement character. Some tokenizers drop them all.
_INVISIBLE_CHARACTERS = (
    r"\u0000-\u001f\u007f-\u009f\u00ad\u200b-\u200f\u202a-\u202e\u2060-\u206f\ufe00-\ufe0f\ufeff\ufffd"
)

# Each pattern's match is deleted, in this order.
RESPONSE_PATTERNS = (
    rf"{_RUN_START}(?:{_SPACE}*(?:{_MARKER}))+{_SPACE}*\Z",
    # Some chat templates put the opening tag in the prompt, so that the log holds only the closing tag.
    rf"\A(?!{_SPACE}*(?:{_OPENING_TAG}))[^<]*(?:<(?!think>)[^<]*)*?</think>{_IS_NOT_MENTION}{_SPACE}*",
    rf"\A(?:{_SPACE}*(?:{_BLOCK}))+{_SPACE}*",
    rf"\A[\s{_INVISIBLE_CHARACTERS}]+\Z",
)
_END_MARKERS, _UNOPENED_BLOCK, _BLOCKS, _INVISIBLE_TEXT = map(re.compile, RESPONSE_PATTERNS)


def clean_response(text: str, *, keep_reasoning: bool = False) -> str:
    """Return the answer alone. It is empty if the text has no visible character, or ends inside its reasoning."""
    if text.rstrip().endswith(">"):  # spares most texts the search
        text = _END_MARKERS.sub("", text)
    answer = remove_reasoning(text)
    if not answer or _INVISIBLE_TEXT.match(answer):
        return ""
    return text if keep_reasoning else answer


def remove_reasoning(text: str) -> str:
    if "</think>" in text and (match := _UNOPENED_BLOCK.match(text)):
        text = text[match.end() :]
    match = _BLOCKS.match(text)
    return text[match.end() :] if match else text
