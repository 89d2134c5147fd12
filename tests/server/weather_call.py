"""One question, and the call that a model with Qwen 3's template answers it with."""

PARAMETERS = {
    "type": "object",
    "properties": {"city": {"enum": ["Oslo", "Zürich"]}},
    "required": ["city"],
    "additionalProperties": False,
}
FUNCTION = {"name": "weather", "description": "Today's."}
CALL = '<tool_call>\n{"name": "weather", "arguments": {"city": "Zürich"}}\n</tool_call>'
USER = {"role": "user", "content": "Rain?"}


def saying(words, **more):
    """Makes a model with random weights say this."""
    return {"guided_choice": [words], **more}
