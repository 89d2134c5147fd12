"""Chat templates for Ollama's files that hold none, since Ollama writes their prompts itself.

Only gpt-oss's has thinking and tools of its own. With the others, calls take the generic format.
"""

from pathlib import Path

HARMONY = Path(__file__).with_name("harmony.jinja").read_text(encoding="utf-8")
GEMMA3 = (
    "{{ bos_token }}{% set has_system = messages[0].role == 'system' %}"
    "{% for turn in (messages[1:] if has_system else messages) %}"
    "{% if turn.role != loop.cycle('user', 'assistant') %}"
    "{{ raise_exception('The user and the assistant must take turns') }}{% endif %}"
    "{{ '<start_of_turn>' ~ loop.cycle('user', 'model') ~ '\\n' }}"
    "{{ messages[0].content ~ '\\n\\n' if has_system and loop.first else '' }}"
    "{{ turn.content | trim ~ '<end_of_turn>\\n' }}{% endfor %}"
    "{{ '<start_of_turn>model\\n' if add_generation_prompt else '' }}"
)
MISTRAL3 = (
    "{{ bos_token }}{% for turn in messages %}{% if turn.role == 'system' %}"
    "[SYSTEM_PROMPT]{{ turn.content }}[/SYSTEM_PROMPT]{% elif turn.role == 'assistant' %}"
    "{{ turn.content ~ eos_token }}{% else %}[INST]{{ turn.content }}[/INST]{% endif %}{% endfor %}"
)


def gemma4(empty_thought: bool) -> str:
    """The larger models think unless their answer begins with an empty thought."""
    return (
        "{{ bos_token }}{% for turn in messages %}"
        "{{ '<|turn>' ~ {'assistant': 'model', 'system': 'system'}.get(turn.role, 'user') }}"
        "{{ '\\n' ~ turn.content | trim ~ '<turn|>\\n' }}{% endfor %}"
        "{% if add_generation_prompt %}{{ '<|turn>model\\n' }}"
        + "{{ '<|channel>thought\\n<channel|>' }}" * empty_thought
        + "{% endif %}"
    )
